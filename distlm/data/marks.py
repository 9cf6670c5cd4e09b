# FORWARD distlm.data.tokens
from distlm.data.tokens import *  # noqa: F403
