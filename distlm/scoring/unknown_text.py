# FORWARD distlm.scoring.unknown_words
from distlm.scoring.unknown_words import *  # noqa: F403
