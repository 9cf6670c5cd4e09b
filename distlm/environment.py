"""This puts back state that belongs to the whole process, which may be a program that calls distlm."""

import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables for a while, or unset those that are None. No other variable is touched."""
    before = {name: os.environ.get(name) for name in values}
    try:
        _assign(values)
        yield
    finally:
        _assign(before)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Undo a library's draws from Python's global generator, which the program may have seeded."""
    before = random.getstate()
    try:
        yield
    finally:
        random.setstate(before)


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
