"""Runs of different lengths, kept one after another in a flat array."""

from typing import NamedTuple

import numpy as np


class Ragged(NamedTuple):
    values: np.ndarray
    owners: np.ndarray
    """The run that each value is in."""
    firsts: np.ndarray
    """Where each run starts among the values."""


def ranges(starts: np.ndarray, sizes: np.ndarray) -> Ragged:
    """range(start, start + size) for each."""
    firsts, owners = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    return Ragged(np.arange(len(owners)) + (starts - firsts)[owners], owners, firsts)
