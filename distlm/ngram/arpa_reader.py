# FORWARD distlm.ngram.arpa
from distlm.ngram.arpa import *  # noqa: F403
