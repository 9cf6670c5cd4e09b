# FORWARD distlm.data.readers.delimited
from distlm.data.readers.delimited import *  # noqa: F403
