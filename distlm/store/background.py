# FORWARD distlm.store.threads
from distlm.store.threads import *  # noqa: F403
