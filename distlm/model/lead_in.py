"""A lead-in stands in for the earlier text when a network that crosses records scores a record alone.

Such a network has hardly met padding. Its averages would hold only the record's first few words, and it would
expect those again so strongly that it could do worse than a unigram model.
"""

import numpy as np

from distlm.data.vocabulary import END
from distlm.model.runs import padding_of

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class LeadIn:
    """Its words are spread evenly over the training frequencies. Stored models' scores depend on them."""

    def __init__(self, counts: np.ndarray, length: int) -> None:
        edges = np.cumsum(counts[END + 1 :])
        points = np.arange(1, length + 1) * _GOLDEN_RATIO % 1 * edges[-1]
        self._words = END + 1 + edges[:-1].searchsorted(points, side="right")
        self._start_mark = len(counts)

    def applied(self, contexts: np.ndarray) -> np.ndarray:
        """Keep the nearest word of each context's padding, and put the lead-in beyond it."""
        places = np.arange(-contexts.shape[1], 0) + padding_of(contexts, self._start_mark)[:, None] - 1
        return np.where(places >= 0, self._words.take(places, mode="clip"), contexts)
