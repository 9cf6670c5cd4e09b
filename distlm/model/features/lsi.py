# FORWARD distlm.model.features.given
from distlm.model.features.given import *  # noqa: F403
