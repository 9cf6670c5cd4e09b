"""Count words and pairs of words in one process. Memory follows the number of distinct pairs."""

import itertools

import numpy as np

from distlm.data.dataset import Dataset
from distlm.ngram.trie import Trie

_BLOCKS_TOGETHER = 256


def count_bigrams(data: Dataset) -> tuple[Trie, list[np.ndarray]]:
    """Return the training split's trie of two levels, and the counts of its nodes."""
    base, blocks = data.vocab_size + 1, iter(data.split("train", 2))
    keys, counts = np.empty((2, 0), np.int64)
    while found := [
        each.targets * base + each.contexts[:, 0] for each in itertools.islice(blocks, _BLOCKS_TOGETHER)
    ]:
        new_keys, new_counts = np.unique(np.concatenate(found), return_counts=True)
        keys, which = np.unique(np.append(keys, new_keys), return_inverse=True)
        counts = np.bincount(which, np.append(counts, new_counts)).astype(np.int64)
    return Trie.of_keys([np.arange(base), keys]), [
        np.bincount(keys // base, counts, base).astype(np.int64),
        counts,
    ]
