# FORWARD distlm.tools.score
from distlm.tools.score import *  # noqa: F403
