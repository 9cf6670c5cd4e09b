# FORWARD distlm.cli.train
from distlm.cli.train import *  # noqa: F403
