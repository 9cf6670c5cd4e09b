# FORWARD distlm.training.loop
from distlm.training.loop import *  # noqa: F403
