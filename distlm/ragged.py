"""A ragged array keeps runs of different lengths one after another in a flat array."""

from typing import NamedTuple

import numpy as np


class Ragged(NamedTuple):
    values: np.ndarray
    owners: np.ndarray
    """For each value, this is the index of its run."""
    firsts: np.ndarray
    """For each run, this is the position of its first value."""


def ranges(starts: np.ndarray, sizes: np.ndarray) -> Ragged:
    """Concatenate range(start, start + size) for each start and size."""
    firsts, owners = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    return Ragged(np.arange(len(owners)) + (starts - firsts)[owners], owners, firsts)
