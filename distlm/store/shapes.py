# FORWARD distlm.store.validation
from distlm.store.validation import *  # noqa: F403
