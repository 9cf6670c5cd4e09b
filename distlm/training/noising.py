"""Noising changes some words of a step's examples: the count floor its targets, word dropout its contexts.

The draws depend only on the seed, the step and an example's place in the batch, so every layout agrees.
"""

import numpy as np

from distlm import randomness
from distlm.data.examples import Examples
from distlm.data.vocabulary import END, UNKNOWN

_MAX_DISCOUNT = 0.5
_COMMON_SHARE = 2e-4  # A word with this share of the text is hidden half as often as the rarest.


class CountFloor:
    """The count floor makes words that training sees seldom, or never, appear as targets more often.

    Nothing but the normaliser ever moves an unseen word's output row, and Adam follows that small gradient at
    full speed, so the word's probability sinks without end. The cure is absolute discounting, applied to the
    targets: every word hands a fraction of one occurrence to the words below the floor, which then appear
    where rare words do. Each occurrence of the unknown word counts as a word of its own.
    """

    def __init__(self, counts: np.ndarray, floor: float, seed: int) -> None:
        self._seed, deficit = seed, np.maximum(floor - counts, 0)
        deficit[END] = 0
        self._recipients = np.flatnonzero(deficit)
        self._edges = np.cumsum(deficit[self._recipients]) / (deficit.sum() or 1)
        chances = (counts > 0) / np.maximum(counts, 1)  # Each occurrence is replaced with this chance.
        chances[END], chances[UNKNOWN] = 0, 1
        needed = deficit.sum() / max(chances @ counts, 1)
        self._chances = (min(needed, _MAX_DISCOUNT) * chances).astype(np.float32)
        self.share_met = _MAX_DISCOUNT / max(needed, _MAX_DISCOUNT)
        """This is the share of the rare words' deficit that the discount can cover."""

    def applied(self, step: int, batch: Examples, first: int = 0) -> Examples:
        """Replace some targets of a step's batch, of which these are the examples from number `first` on."""
        if not len(self._recipients):
            return batch
        words = batch.targets.copy()
        draws = randomness.uniform_run((self._seed, "floor", step), range(first, first + batch.size))
        chances = self._chances[words]
        replaced = draws < chances
        # A draw that is below its chance is uniform there, and so can also choose the word.
        words[replaced] = self._recipients[self._edges[:-1].searchsorted(draws[replaced] / chances[replaced])]
        return Examples(batch.contexts, words)


class WordDropout:
    """Word dropout reads some words as the unknown word, wherever they stand in the contexts of one step.

    A few rare words are enough to recognise a passage by, and a network that sees far learns its training
    text by heart from them. So rare words are hidden most.
    """

    def __init__(self, counts: np.ndarray, rate: float, seed: int) -> None:
        self._seed, common = seed, _COMMON_SHARE * counts.sum()
        self._chances = np.append(rate * common / (common + counts), 0)  # The last is the start mark's.
        self._chances[END] = 0

    def applied(self, step: int, batch: Examples) -> Examples:
        """Hide the step's words in any part of its batch."""
        ids = range(len(self._chances))
        is_hidden = randomness.uniform_run((self._seed, "words", step), ids) < self._chances
        return Examples(np.where(is_hidden.take(batch.contexts), UNKNOWN, batch.contexts), batch.targets)
