# FORWARD distlm.ngram.trie
from distlm.ngram.trie import *  # noqa: F403
