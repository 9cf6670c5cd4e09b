# FORWARD distlm.store.filesystems
from distlm.store.filesystems import *  # noqa: F403
