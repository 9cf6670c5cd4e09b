"""A forked child has only the thread that forked, so a lock that another thread held would never open."""

import os
import sys
import threading
from functools import cached_property

shared_state = threading.RLock()
"""This guards what threads share while they load or score, such as a tape's buffers and Hydra's globals.

A fork waits for it, so no child finds it held, or that state half changed. There is only one, because a fork
would have to take several in the right order. Never wait for storage or for a collective while holding it.
"""

os.register_at_fork(
    before=shared_state.acquire, after_in_parent=shared_state.release, after_in_child=shared_state.release
)


def _unlock_cached_properties() -> None:
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{__package__}.")]
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    for member in (each for owner in classes for each in vars(owner).values()):
        if isinstance(member, cached_property):
            vars(member)["lock"] = threading.RLock()


if sys.version_info < (3, 12):  # Later versions' cached properties have no lock.
    os.register_at_fork(after_in_child=_unlock_cached_properties)
