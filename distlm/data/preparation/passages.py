"""Draw the held-out splits from the training input, as passages of consecutive records.

The records are cut into stretches, and each stretch gives each split one passage, of exactly its share. The
stretches grow as they go on, so a larger corpus has both more passages and longer ones. Their places do not
depend on what follows, so text that is added at the end moves no records but those of the last stretch.
"""

import math
from typing import NamedTuple

import numpy as np

TRAIN, VALID, TEST = range(3)
"""These are the splits' places in `SPLITS`."""

_FIRST_STRETCH = 20
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples are spread evenly, and follow no period that the text may have.


class Passages(NamedTuple):
    """The records from `edges[i]` up to `edges[i + 1]` belong to the split numbered `splits[i]`."""

    edges: np.ndarray
    splits: np.ndarray

    @classmethod
    def drawn(cls, records: int, valid: float, test: float) -> "Passages":
        count = math.ceil(math.sqrt(records / _FIRST_STRETCH))
        edges = np.minimum(_FIRST_STRETCH * np.arange(count + 1) ** 2, records)
        sizes = np.diff(edges)
        valids, tests = (np.diff((edges * share + 0.5).astype(np.int64)) for share in (valid, test))
        tests = np.minimum(tests, sizes - valids)
        # Each passage has a half of its stretch, unless it needs more, so one share does not move the other.
        middles = np.clip(sizes // 2, valids, sizes - tests)
        spare = np.stack([middles - valids, sizes - middles - tests])
        before = (spare * ((np.arange(count) + 1) * _GOLDEN % 1)).astype(np.int64)
        after = spare - before
        lengths = np.stack([before[0], valids, after[0] + before[1], tests, after[1]], axis=1)
        splits = np.tile(np.array([TRAIN, VALID, TRAIN, TEST, TRAIN], np.int8), count)
        return cls(np.append(0, np.cumsum(lengths)), splits)

    @classmethod
    def whole(cls, records: int, split: int) -> "Passages":
        return cls(np.array([0, records]), np.array([split], np.int8))

    def within(self, start: int, stop: int) -> "Passages":
        edges = self.edges.clip(start, stop) - start
        kept = np.flatnonzero(np.diff(edges))
        return Passages(np.append(0, edges[kept + 1]), self.splits[kept])

    def of_records(self) -> np.ndarray:
        """Return the split of each record."""
        return np.repeat(self.splits, np.diff(self.edges))
