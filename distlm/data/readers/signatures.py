# FORWARD distlm.data.readers.spans
from distlm.data.readers.spans import *  # noqa: F403
