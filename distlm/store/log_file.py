# FORWARD distlm.store.run_folder
from distlm.store.run_folder import *  # noqa: F403
