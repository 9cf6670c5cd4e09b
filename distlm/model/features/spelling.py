"""A word's spelling features are the mean of the rows that its character n-grams hash to.

Stored models depend on every constant here.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from torch import Tensor
from torch.nn.functional import embedding_bag

from distlm.data.vocabulary import SPECIAL_WORDS
from distlm.model.devices import to_device
from distlm.model.features.rows import RowSource
from distlm.model.fetching import Lookup
from distlm.model.parameter import Gradients
from distlm.ragged import ranges

_SHORTEST, _LONGEST = 3, 5
_MAX_CHARACTERS = 32
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CHUNK_WORDS = 2**14


def hashed_ngrams(words: Sequence[str], buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """Return all the words' buckets in one array, and each word's count. Both ends of a word are marked."""
    marked = np.array([f"\2{word[:_MAX_CHARACTERS]}\3" for word in words], f"U{_MAX_CHARACTERS + 2}")
    codes, lengths = marked.view(np.uint32).reshape(len(words), -1), np.char.str_len(marked)[:, None]
    hashes, found, fits = np.zeros(codes.shape, np.uint64), [], []
    for size in range(1, _LONGEST + 1):
        starts = np.arange(codes.shape[1] - size + 1)
        hashes = (hashes[:, : len(starts)] + codes[:, size - 1 :]) * _MULTIPLIER
        if size >= _SHORTEST:
            found.append(hashes)
            fits.append(starts + size <= lengths)
    kept = np.hstack(fits)
    return ((np.hstack(found)[kept] >> 32) % buckets).astype(np.int32), kept.sum(1)


class Spelling:
    """This source gives zeros for the end mark, the unknown word and the start mark."""

    def __init__(self, rows: RowSource, words: pa.Array) -> None:
        self.table, self._rows, first = rows.table, rows, len(SPECIAL_WORDS)
        chunks = [
            hashed_ngrams(words[at : at + _CHUNK_WORDS].to_pylist(), self.table.ownership.total)
            for at in range(first, len(words), _CHUNK_WORDS)
        ]
        self._buckets = np.concatenate([np.empty(0, np.int32), *(buckets for buckets, _ in chunks)])
        self.sizes = np.concatenate([[0] * first, *(sizes for _, sizes in chunks), [0]])
        self._starts = np.cumsum(self.sizes) - self.sizes

    def rows_of(self, words: np.ndarray) -> np.ndarray:
        """Return the words' rows one after another. A word has `sizes[word]` of them."""
        return self._buckets[ranges(self._starts[words], self.sizes[words]).values].astype(np.int64)

    def look_up(self, words: np.ndarray) -> Lookup:
        return self._mean(self.rows_of(words), self.sizes[words])

    def of_new(self, words: Sequence[str]) -> Tensor:
        """Return the spelling features of words that need not be in the vocabulary."""
        return self._mean(*hashed_ngrams(words, self.table.ownership.total)).read()

    def _mean(self, buckets: np.ndarray, sizes: np.ndarray) -> Lookup:
        rows, places = np.unique(buckets, return_inverse=True)
        found, table = self._rows.look_up(rows.astype(np.int64)), self.table.value
        shares = to_device(1 / np.maximum(sizes, 1), table.device).to(table.dtype)[:, None]
        runs = ranges(sizes, sizes)
        index, owners, firsts = (to_device(each, table.device) for each in (places, runs.owners, runs.firsts))

        def backward(grad_means: Tensor, gradients: Gradients) -> None:
            grad_each = (grad_means * shares).index_select(0, owners)
            found.backward(
                table.new_zeros(len(rows), table.shape[1]).index_add_(0, index, grad_each), gradients
            )

        return Lookup(lambda: embedding_bag(index, found.read(), firsts, mode="sum") * shares, backward)
