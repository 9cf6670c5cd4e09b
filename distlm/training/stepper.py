# FORWARD distlm.training.metrics
from distlm.training.metrics import *  # noqa: F403
