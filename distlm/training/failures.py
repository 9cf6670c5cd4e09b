# FORWARD distlm.training.lease
from distlm.training.lease import *  # noqa: F403
