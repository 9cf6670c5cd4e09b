# FORWARD distlm.store.results
from distlm.store.results import *  # noqa: F403
