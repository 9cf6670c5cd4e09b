# FORWARD distlm.tracking.mirror
from distlm.tracking.mirror import *  # noqa: F403
