"""The last two words of a context, and the last three, each hash to a row of one table.

The rows are learned like word features, and their sum is added to the encoder's first hidden layer. They hold
what the text says about a particular phrase, at the cost of two look-ups. Stored models depend on the hash.

Most phrases occur once, so a row soon knows its example's answer, and a second epoch would teach the network
to trust that. Each epoch therefore starts with an empty table.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distlm.data.vocabulary import UNKNOWN
from distlm.kernels.window import PACKED_STEP, packed_sums
from distlm.model.features.spelling import HASH_MULTIPLIER
from distlm.model.parameter import Parameter

NGRAMS = "ngrams"
"""This is the table's stored name."""
ROWS_AN_EXAMPLE = 2


def rows_of(contexts: np.ndarray, start_mark: int, total: int) -> np.ndarray:
    """Return (examples, 2) rows. A word that scoring has added to the vocabulary counts as unknown."""
    words = contexts[:, : ROWS_AN_EXAMPLE + 1].T
    words = np.where(words > start_mark, UNKNOWN, words).astype(np.uint64, order="C") + 1
    hashes, rows = words[0] * HASH_MULTIPLIER, np.empty((len(contexts), ROWS_AN_EXAMPLE), np.int64)
    for earlier in range(ROWS_AN_EXAMPLE):
        hashes = (hashes + words[earlier + 1]) * HASH_MULTIPLIER
        rows[:, earlier] = (hashes >> 32) * total >> 32
    return rows


class Ngrams(NamedTuple):
    table: Parameter
    start_mark: int

    def rows_of(self, contexts: np.ndarray) -> np.ndarray:
        return rows_of(contexts, self.start_mark, self.table.ownership.total)

    def of_contexts(self, contexts: np.ndarray) -> Tensor:
        """Every worker that shares the table must call this."""
        return self.table.fetch(self.rows_of(contexts).ravel()).unflatten(0, (-1, ROWS_AN_EXAMPLE)).sum(1)


def packed(rows: Tensor) -> Tensor:
    """Under `model.fast` the rows are stored in 8 bits."""
    return (rows / PACKED_STEP).round_().clamp_(-127, 127).to(torch.int8)


class PackedNgrams(NamedTuple):
    """Scoring maps the stored rows, so processes share them. They were dealt in turn to the flat `pieces`."""

    pieces: list[np.ndarray]
    width: int
    start_mark: int
    device: str

    def rows_of(self, contexts: np.ndarray) -> np.ndarray:
        return rows_of(contexts, self.start_mark, sum(map(len, self.pieces)) // self.width)

    def of_contexts(self, contexts: np.ndarray) -> Tensor:
        return torch.from_numpy(packed_sums(self.pieces, self.rows_of(contexts), self.width)).to(self.device)
