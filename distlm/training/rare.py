"""A floor under the counts of words that training sees too seldom, or never.

Nothing but the normaliser ever moves an unseen word's output row, and Adam follows that small gradient at
full speed, so the word's probability sinks without end. The cure is absolute discounting, applied to the
targets: every word hands a fraction of one occurrence to the words below the floor, which so turn up where
rare words do. Each occurrence of the unknown word counts as a word of its own.
"""

import numpy as np

from distlm import randomness
from distlm.corpus.examples import Examples
from distlm.corpus.vocabulary import END, UNKNOWN

_LARGEST_DISCOUNT = 0.5


class CountFloor:
    def __init__(self, counts: np.ndarray, floor: float, seed: int) -> None:
        self._seed, lack = seed, np.maximum(floor - counts, 0)
        lack[END] = 0
        self._takers = np.flatnonzero(lack)
        self._edges = np.cumsum(lack[self._takers]) / (lack.sum() or 1)
        chances = (counts > 0) / np.maximum(counts, 1)  # of each occurrence, to be handed over
        chances[END], chances[UNKNOWN] = 0, 1
        needed = lack.sum() / max(chances @ counts, 1)
        self._chances = (min(needed, _LARGEST_DISCOUNT) * chances).astype(np.float32)
        self.share_met = _LARGEST_DISCOUNT / max(needed, _LARGEST_DISCOUNT)
        """Of what the words below the floor lack."""

    def applied(self, step: int, batch: Examples) -> Examples:
        """A global batch, with some targets replaced. It depends on the seed and the step alone."""
        if not len(self._takers):
            return batch
        words = batch.targets.copy()
        draws = randomness.uniform((self._seed, "floor", step), range(1), batch.size)[0]
        chances = self._chances[words]
        given = draws < chances
        # A draw that is below its chance is uniform there, and so can also choose the word.
        words[given] = self._takers[self._edges[:-1].searchsorted(draws[given] / chances[given])]
        return Examples(batch.contexts, words)
