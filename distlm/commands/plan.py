# FORWARD distlm.planning.calibration
from distlm.planning.calibration import *  # noqa: F403
