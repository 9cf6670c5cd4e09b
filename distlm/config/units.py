# FORWARD distlm.config.values
from distlm.config.values import *  # noqa: F403
