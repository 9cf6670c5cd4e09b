# FORWARD distlm.runtime.tasks
from distlm.runtime.tasks import *  # noqa: F403
