# FORWARD distlm.store.streams
from distlm.store.streams import *  # noqa: F403
