"""Consecutive examples share all but one word of their contexts, so a run of them needs each word once."""

from typing import NamedTuple

import numpy as np

from distlm.data.vocabulary import END
from distlm.ragged import ranges


class Runs(NamedTuple):
    """Example i's context is `words[firsts[i] : lasts[i] + 1]`, oldest word first.

    A context that is padded keeps one word of its padding.
    """

    words: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray
    sizes: np.ndarray
    """The first example of each run has the run's number of examples here, and the others have 0."""


def padding_of(contexts: np.ndarray, start_mark: int) -> np.ndarray:
    """Return how many of each context's oldest places hold a mark and not a word."""
    is_word = ((contexts != start_mark) & (contexts != END))[:, ::-1]
    oldest = is_word.argmax(1)
    return np.where(is_word[np.arange(len(contexts)), oldest], oldest, contexts.shape[1])


def runs_of(contexts: np.ndarray, start_mark: int, cuts: np.ndarray | slice) -> Runs:
    """Find the runs among any examples. A new one also begins at each of `cuts`."""
    size, most = contexts.shape
    lengths = np.minimum(most - padding_of(contexts, start_mark) + 1, most)
    differs = np.ones((size, most), bool)  # The last column makes sure that every row has a difference.
    np.not_equal(contexts[1:, 1:], contexts[:-1, :-1], out=differs[1:, :-1])
    begins = differs.argmax(1) < lengths - 1
    begins[:1] = begins[cuts] = True

    added = np.where(begins, lengths, 1)  # An example that continues a run adds only its nearest word.
    lasts, entries = np.cumsum(added) - 1, ranges(np.zeros(size, np.int64), added)
    words = contexts[entries.owners, added[entries.owners] - 1 - entries.values]
    sizes = np.zeros(size, np.int64)
    sizes[begins] = np.diff(np.flatnonzero(begins), append=size)
    return Runs(words, lasts - lengths + 1, lasts, sizes)
