# FORWARD distlm.scoring.mixture
from distlm.scoring.mixture import *  # noqa: F403
