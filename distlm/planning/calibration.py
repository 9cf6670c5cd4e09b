# FORWARD distlm.planning.planner
from distlm.planning.planner import *  # noqa: F403
