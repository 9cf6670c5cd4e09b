# FORWARD distlm.training.noising
from distlm.training.noising import *  # noqa: F403
