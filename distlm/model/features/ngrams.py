"""The last two words of a context, and the last three, each hash to a row of one table.

The rows are learned like word features, and their sum is added to the encoder's first hidden layer. They hold
what the text says about a particular phrase, at the cost of two look-ups. Stored models depend on the hash.

Most phrases occur once, so a row soon knows its example's answer, and a second epoch would teach the network
to trust that. Each epoch therefore starts with an empty table.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from distlm.data.vocabulary import UNKNOWN
from distlm.model.features.spelling import HASH_MULTIPLIER
from distlm.model.parameter import Parameter

NGRAMS = "ngrams"
"""This is the table's stored name."""
ROWS_AN_EXAMPLE = 2


class Ngrams(NamedTuple):
    table: Parameter
    start_mark: int

    def rows_of(self, contexts: np.ndarray) -> np.ndarray:
        """Return (examples, 2) rows. A word that scoring has added to the vocabulary counts as unknown."""
        words = contexts[:, : ROWS_AN_EXAMPLE + 1]
        words = np.where(words > self.start_mark, UNKNOWN, words).astype(np.uint64)
        hashes, rows = (words[:, 0] + 1) * HASH_MULTIPLIER, np.empty((len(words), ROWS_AN_EXAMPLE), np.int64)
        for earlier in range(ROWS_AN_EXAMPLE):
            hashes = (hashes + words[:, earlier + 1] + 1) * HASH_MULTIPLIER
            rows[:, earlier] = (hashes >> 32) * self.table.ownership.total >> 32
        return rows

    def of_contexts(self, contexts: np.ndarray) -> Tensor:
        """Every worker that shares the table must call this."""
        return self.table.fetch(self.rows_of(contexts).ravel()).unflatten(0, (-1, ROWS_AN_EXAMPLE)).sum(1)
