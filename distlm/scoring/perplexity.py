# FORWARD distlm.scoring.evaluation
from distlm.scoring.evaluation import *  # noqa: F403
