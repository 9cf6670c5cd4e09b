# FORWARD distlm.config.compose
from distlm.config.compose import *  # noqa: F403
