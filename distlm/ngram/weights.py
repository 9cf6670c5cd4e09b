# FORWARD distlm.ngram.interpolated
from distlm.ngram.interpolated import *  # noqa: F403
