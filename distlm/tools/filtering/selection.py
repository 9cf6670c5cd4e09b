"""Choose records by a value, such as their perplexity: within bounds, or by their rank in the corpus."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from distlm.store.threads import in_threads

BUCKETS = "head", "middle", "tail"

_IGNORED_BITS = 46, 32, 0
"""Each pass over the values tells them apart by all but this many of their last bits."""

Source = Callable[[], Iterable[np.ndarray]]
"""A source yields some of the corpus's values in batches, each time that it is called."""


class Bounds(NamedTuple):
    """Only the records whose value lies within these bounds are kept."""

    least: float | None = None
    most: float | None = None

    def contains(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the records to keep. A blank one has no value, and is never within."""
        most = math.inf if self.most is None else self.most
        return (values >= (-math.inf if self.least is None else self.least)) & (values <= most)


@dataclass(frozen=True)
class Selection:
    """The records within `bounds` are ranked from the lowest value up, and cut after each share."""

    bounds: Bounds = Bounds()
    shares: tuple[Fraction, ...] = ()
    """One share keeps the records before the cut. Two shares make a head, a middle and a tail."""

    def mask(self, bounds: Bounds, values: np.ndarray) -> np.ndarray:
        """Say which records go in a part. If nothing is chosen, even blank ones do."""
        return bounds.contains(values) | (self == Selection())

    @property
    def parts(self) -> tuple[str, ...]:
        """Name the output's subfolder for each part that is kept. A lone part has none."""
        return BUCKETS if len(self.shares) > 1 else ("",)

    def bounds_of_parts(self, sources: Sequence[Source]) -> list[Bounds]:
        """Return the bounds that give each part its share, rounded up. Ties go to the earlier part."""
        least, most = self.bounds
        found = []
        for last, following in _around_cuts(sources, self.bounds, self.shares):
            near = last + max(abs(last), 1)
            threshold = _round_number_between(last, min(following, near, math.inf if most is None else most))
            found.append(Bounds(least, threshold))
            least = max(threshold, math.nextafter(last, math.inf))
        return (found + [Bounds(least, most)] * len(self.parts))[: len(self.parts)]


def _around_cuts(
    sources: Sequence[Source], bounds: Bounds, shares: Sequence[Fraction]
) -> list[tuple[float, float]]:
    """Return the last value before each cut and the next higher one, without holding them all.

    Floats sort as `_ordered` bits do. The first pass counts them in bins of their leading bits, and
    each later pass divides only the bins on either side of a cut, until such a bin is a single value.
    """
    counts, divided, coarser = Counter[int](), [-(2**63), 0], 63
    for finer in _IGNORED_BITS:
        for start in divided:
            del counts[start]
        for found in in_threads(partial(_count_bins, bounds, divided, coarser, finer), sources):
            counts.update(found)
        if not (starts := sorted(counts)):
            return []
        ranks = list(itertools.accumulate(counts[start] for start in starts))
        places = [bisect.bisect_left(ranks, share * ranks[-1]) for share in shares]
        divided, coarser = [start for at in places for start in starts[at : at + 2]], finer
    values = [*_ordered(np.array(starts, np.int64)).view(np.float64).tolist(), math.inf]
    return [(values[at], values[at + 1]) for at in places]


def _count_bins(bounds: Bounds, divided: list[int], coarser: int, finer: int, source: Source) -> Counter[int]:
    counts = Counter[int]()
    for values in source():
        bits = _ordered(values[bounds.contains(values)].view(np.int64))
        bits = bits[np.isin(bits >> coarser << coarser, divided)]
        starts, sizes = np.unique(bits >> finer << finer, return_counts=True)
        counts.update(dict(zip(starts.tolist(), sizes.tolist(), strict=True)))
    return counts


def _ordered(bits: np.ndarray) -> np.ndarray:
    """Turn the bits of negative floats round, so that all sort as the floats do. This undoes itself."""
    return np.asarray(bits ^ (bits >> 63 & 2**63 - 1))


def _round_number_between(low: float, high: float) -> float:
    """Return a number of few digits, well clear of both, so that rounding moves no score across it."""
    middle, margin = (low + high) / 2, (high - low) / 4
    numbers = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next((each for each in numbers if low + margin < each < high - margin), low)
