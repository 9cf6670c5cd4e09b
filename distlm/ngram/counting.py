"""Count every n-gram of a text, with one sort for each level."""

from typing import NamedTuple

import numpy as np

from distlm.corpus.dataset import Dataset
from distlm.corpus.vocabulary import END
from distlm.errors import UserError
from distlm.machine import available_bytes
from distlm.ngram.trie import Trie

MOST_NGRAMS = 2**31 - 1
"""A level holds at most this many n-grams, because its nodes and counts are int32."""

_TOKEN_BYTES, _LEVEL_BYTES = 100, 24  # These are per token, in the worst case that no n-gram repeats.


class Counts(NamedTuple):
    trie: Trie
    counts: list[np.ndarray]
    """These are indexed by level and node. The start mark is never predicted, so its own count is 0."""


def training_text(data: Dataset, order: int) -> np.ndarray:
    """Return the training split's ids, after checking that there is enough memory to count them."""
    tokens = data.tokens("train")
    needed, free = tokens * (_TOKEN_BYTES + _LEVEL_BYTES * (order - 1)), available_bytes()
    if 2 * tokens > MOST_NGRAMS:  # Start marks can double the length.
        raise UserError(f"{data} has {tokens:,} training tokens; n-grams take {MOST_NGRAMS // 2:,} at most")
    if needed > free:
        raise UserError(
            f"counting {order}-grams in {tokens:,} tokens may take {needed / 2**30:.1f} GiB, and "
            f"{free / 2**30:.1f} GiB are free; use less text, a lower order or a larger machine"
        )
    return np.concatenate([examples.targets.astype(np.int32) for examples in data.split("train", 2)])


def count(ids: np.ndarray, vocab_size: int, order: int) -> Counts:
    """Count the n-grams in `ids`, which holds whole records, each with its end mark."""
    record_starts = np.append(0, np.flatnonzero(ids == END)[:-1] + 1)
    text, trie = np.insert(ids, record_starts, vocab_size), Trie.of_words(vocab_size)
    counts = [np.bincount(ids, minlength=vocab_size + 1).astype(np.int32)]
    starts, nodes = np.arange(len(text), dtype=np.int32), text  # These follow each occurrence up the levels.
    for _ in range(1, order):
        longer = text[starts] != vocab_size
        starts = starts[longer] - 1
        keys, nodes, totals = np.unique(
            trie.key(nodes[longer], text[starts]), return_inverse=True, return_counts=True
        )
        trie.keys.append(keys)
        counts.append(totals.astype(np.int32))
    return Counts(trie, counts)
