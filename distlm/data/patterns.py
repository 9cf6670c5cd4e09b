# FORWARD distlm.data.words
from distlm.data.words import *  # noqa: F403
