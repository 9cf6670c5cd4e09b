# FORWARD distlm.data.readers.text
from distlm.data.readers.text import *  # noqa: F403
