# FORWARD distlm.scoring.scorer
from distlm.scoring.scorer import *  # noqa: F403
