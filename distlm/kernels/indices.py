"""These kernels do a step's index arithmetic in linear time, where NumPy would sort."""

import numpy as np

from distlm.kernels.language import Integers, Variable, loop, when
from distlm.kernels.library import kernel


def _number_distinct(
    numbers: np.ndarray, distinct: np.ndarray, count: np.ndarray, keys: np.ndarray, seen: np.ndarray
) -> None:
    for at, key in enumerate(keys):
        if key >= 0 and not seen[key]:
            distinct[count[0]] = key
            seen[key] = count[0] = count[0] + 1
        numbers[at] = seen[key] - 1 if key >= 0 else -1


@kernel(_number_distinct)
def number_distinct(
    numbers: Integers, distinct: Integers, count: Integers, keys: Integers, seen: Integers
) -> None:
    """Add the new keys to a list of `count` distinct ones, and give each key its number in that list.

    A negative key gets -1. For every possible key, `seen` holds its number plus 1, or 0 if it has none.
    """
    found = Variable(count[0])
    for at in loop(0, keys.columns):
        key, numbers[at] = keys[at], -1
        with when(key >= 0):
            with when(seen[key].equals(0)):
                distinct[found.value] = key
                seen[key] = found.value = found.value + 1
            numbers[at] = seen[key] - 1
    count[0] = found.value


def _invert(starts: np.ndarray, order: np.ndarray, keys: np.ndarray) -> None:
    entries = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
    starts[...], order[: len(entries)] = keys[entries].searchsorted(np.arange(len(starts))), entries


@kernel(_invert)
def invert(starts: Integers, order: Integers, keys: Integers) -> None:
    """Sort positions by key, so that order[starts[k] : starts[k + 1]] are those with the key k.

    Negative keys are left out, and the others must be below len(starts) - 1.
    """
    for key in loop(0, starts.columns):
        starts[key] = 0
    for at in loop(0, keys.columns):
        with when(keys[at] >= 0):
            starts[keys[at]] += 1
    end = Variable(0)
    for key in loop(0, starts.columns):
        starts[key] = end.value = end.value + starts[key]
    for back in loop(0, keys.columns):  # Filling each run from its end leaves `starts` at its start.
        at = keys.columns - 1 - back
        key = keys[at]
        with when(key >= 0):
            starts[key] = place = starts[key] - 1
            order[place] = at
