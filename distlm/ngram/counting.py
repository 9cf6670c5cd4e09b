"""Counts every n-gram of a text, with one sort a level."""

from typing import NamedTuple

import numpy as np

from distlm.corpus.dataset import Dataset
from distlm.corpus.vocabulary import END
from distlm.errors import UserError
from distlm.machine import available_bytes
from distlm.ngram.trie import Trie

MOST_NGRAMS = 2**31 - 1
"""In a level, whose nodes and counts are int32."""

_TOKEN_BYTES, _LEVEL_BYTES = 100, 24  # for each token, if no n-gram were to occur twice


class Counts(NamedTuple):
    trie: Trie
    counts: list[np.ndarray]
    """By level and node. The start mark is never predicted, so its own count is 0."""


def training_text(data: Dataset, order: int) -> np.ndarray:
    """The training split's ids, if there is room to count them."""
    tokens = data.tokens("train")
    needed, free = tokens * (_TOKEN_BYTES + _LEVEL_BYTES * (order - 1)), available_bytes()
    if 2 * tokens > MOST_NGRAMS:  # with the start marks
        raise UserError(f"{data} has {tokens:,} training tokens; n-grams take {MOST_NGRAMS // 2:,} at most")
    if needed > free:
        raise UserError(
            f"counting {order}-grams in {tokens:,} tokens may take {needed / 2**30:.1f} GiB, and "
            f"{free / 2**30:.1f} GiB are free; use less text, a lower order or a larger machine"
        )
    return np.concatenate([examples.targets.astype(np.int32) for examples in data.split("train", 2)])


def with_start_marks(ids: np.ndarray, vocab_size: int) -> np.ndarray:
    return np.insert(ids, np.append(0, np.flatnonzero(ids == END)[:-1] + 1), vocab_size)


def count(ids: np.ndarray, vocab_size: int, order: int) -> Counts:
    """`ids` are whole records, each with its end mark."""
    text, trie = with_start_marks(ids, vocab_size), Trie.of_words(vocab_size)
    counts = [np.bincount(ids, minlength=vocab_size + 1).astype(np.int32)]
    starts, nodes = np.arange(len(text), dtype=np.int32), text  # of each occurrence in the last level
    for _ in range(1, order):
        longer = text[starts] != vocab_size
        starts = starts[longer] - 1
        keys, nodes, its = np.unique(
            trie.key(nodes[longer], text[starts]), return_inverse=True, return_counts=True
        )
        trie.keys.append(keys)
        counts.append(its.astype(np.int32))
    return Counts(trie, counts)
