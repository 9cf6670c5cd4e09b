"""A word's spelling features are the mean of the rows that its character n-grams hash to.

Stored models depend on every constant here.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from torch import Tensor

from distlm.data.vocabulary import SPECIAL_WORDS
from distlm.model.devices import to_device
from distlm.model.parameter import Parameter
from distlm.model.rows import gather, mean_rows
from distlm.ragged import ranges

_SHORTEST, _LONGEST = 3, 5
_MAX_CHARACTERS = 32
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CHUNK_WORDS = 2**14


def hashed_ngrams(words: Sequence[str], buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """Return all the words' buckets in one array, and each word's count. Both ends of a word are marked."""
    marked = np.array([f"\2{word[:_MAX_CHARACTERS]}\3" for word in words], f"U{_MAX_CHARACTERS + 2}")
    codes, lengths = marked.view(np.uint32).reshape(len(words), -1), np.char.str_len(marked)[:, None]
    hashes, found, fits = np.zeros(codes.shape, np.uint64), [], []
    for size in range(1, _LONGEST + 1):
        starts = np.arange(codes.shape[1] - size + 1)
        hashes = (hashes[:, : len(starts)] + codes[:, size - 1 :]) * HASH_MULTIPLIER
        if size >= _SHORTEST:
            found.append(hashes)
            fits.append(starts + size <= lengths)
    kept = np.hstack(fits)
    return ((np.hstack(found)[kept] >> 32) % buckets).astype(np.int32), kept.sum(1)


class Spelling:
    """This source gives zeros for the end mark, the unknown word and the start mark."""

    def __init__(self, table: Parameter, words: pa.Array) -> None:
        self.table, first = table, len(SPECIAL_WORDS)
        chunks = [
            hashed_ngrams(words[at : at + _CHUNK_WORDS].to_pylist(), self.table.ownership.total)
            for at in range(first, len(words), _CHUNK_WORDS)
        ]
        self._buckets = np.concatenate([np.empty(0, np.int32), *(buckets for buckets, _ in chunks)])
        self.sizes = np.concatenate([[0] * first, *(sizes for _, sizes in chunks), [0]])
        self._starts = np.cumsum(self.sizes) - self.sizes

    def bags_of(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the words' rows one after another, and where each word's begin."""
        entries = ranges(self._starts[words], self.sizes[words])
        return self._buckets[entries.values].astype(np.int64), entries.firsts

    def plan(self, words: np.ndarray) -> Sequence[np.ndarray]:
        distinct, mentions = np.unique(words, return_inverse=True)
        return *self.bags_of(distinct), mentions.reshape(words.shape)

    def features(self, rows: Tensor, slots: Tensor, firsts: Tensor, mentions: Tensor) -> Tensor:
        return gather(mean_rows(rows, slots, firsts), mentions)

    def of_words(self, words: np.ndarray) -> Tensor:
        return self._means(*self.bags_of(words))

    def of_new(self, words: Sequence[str]) -> Tensor:
        """Return the spelling features of words that need not be in the vocabulary."""
        buckets, sizes = hashed_ngrams(words, self.table.ownership.total)
        return self._means(buckets.astype(np.int64), np.cumsum(sizes) - sizes)

    def _means(self, buckets: np.ndarray, firsts: np.ndarray) -> Tensor:
        (rows, slots), device = np.unique(buckets, return_inverse=True), self.table.value.device
        return mean_rows(self.table.fetch(rows), to_device(slots, device), to_device(firsts, device))
