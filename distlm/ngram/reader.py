# FORWARD distlm.ngram.backoff
from distlm.ngram.backoff import *  # noqa: F403
