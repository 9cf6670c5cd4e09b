"""Word dropout reads some words as the unknown word, wherever they stand in the contexts of one step.

A few rare words are enough to recognise a passage by, and a network that sees far learns its training text
by heart from them. So rare words are hidden most. Targets are never changed.
"""

import numpy as np

from distlm import randomness
from distlm.data.examples import Examples
from distlm.data.vocabulary import END, UNKNOWN

_COMMON_SHARE = 2e-4  # A word with this share of the text is hidden half as often as the rarest.


class WordDropout:
    def __init__(self, counts: np.ndarray, rate: float, seed: int) -> None:
        self._seed, common = seed, _COMMON_SHARE * counts.sum()
        self._chances = np.append(rate * common / (common + counts), 0)  # The last is the start mark's.
        self._chances[END] = 0

    def applied(self, step: int, batch: Examples) -> Examples:
        """Hide the step's words in any part of its batch."""
        ids = range(len(self._chances))
        is_hidden = randomness.uniform_run((self._seed, "words", step), ids) < self._chances
        return Examples(np.where(is_hidden.take(batch.contexts), UNKNOWN, batch.contexts), batch.targets)
