"""This module finds the runs and the padding among contexts, and fills that padding for scoring."""

import math
from typing import NamedTuple

import numpy as np

from distlm.data.vocabulary import END
from distlm.ragged import ranges

LONGEST_RUN = 64
"""Torch, and scoring, cut a run of consecutive examples to this length."""

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Runs(NamedTuple):
    """Consecutive examples share all but one word of their contexts, so a run of them needs each word once.

    Example i's context is `words[firsts[i] : lasts[i] + 1]`, oldest word first. A context that is padded
    keeps one word of its padding.
    """

    words: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray
    sizes: np.ndarray
    """The first example of each run has the run's number of examples here, and the others have 0."""


class Tiles(NamedTuple):
    """Tiles are runs laid out as rows of one length, so that torch can take them in one batched product.

    The example at place j of a tile has its context in `words[tile, j : j + context]`, oldest word first. Of
    those it reads as many of the nearest as `lengths` says.
    """

    words: np.ndarray
    members: np.ndarray
    """These are the examples, (tiles, places). Any past the end of a run only fill the tile."""
    places: np.ndarray
    """Each example has this index in the flattened `members`."""
    lengths: np.ndarray


def padding_of(contexts: np.ndarray, start_mark: int) -> np.ndarray:
    """Return how many of each context's oldest places hold a mark and not a word."""
    is_word = ((contexts != start_mark) & (contexts != END))[:, ::-1]
    oldest = is_word.argmax(1)
    return np.where(is_word[np.arange(len(contexts)), oldest], oldest, contexts.shape[1])


def _lengths_and_beginnings(contexts: np.ndarray, start_mark: int) -> tuple[np.ndarray, np.ndarray]:
    size, most = contexts.shape
    lengths = np.minimum(most - padding_of(contexts, start_mark) + 1, most)
    differs = np.ones((size, most), bool)  # The last column makes sure that every row has a difference.
    np.not_equal(contexts[1:, 1:], contexts[:-1, :-1], out=differs[1:, :-1])
    begins = differs.argmax(1) < lengths - 1
    begins[:1] = True
    return lengths, begins


def runs_of(contexts: np.ndarray, start_mark: int, cuts: np.ndarray | slice) -> Runs:
    """Find the runs among any examples. A new one also begins at each of `cuts`."""
    size, (lengths, begins) = len(contexts), _lengths_and_beginnings(contexts, start_mark)
    begins[cuts] = True
    added = np.where(begins, lengths, 1)  # An example that continues a run adds only its nearest word.
    lasts, entries = np.cumsum(added) - 1, ranges(np.zeros(size, np.int64), added)
    words = contexts[entries.owners, added[entries.owners] - 1 - entries.values]
    sizes = np.zeros(size, np.int64)
    sizes[begins] = np.diff(np.flatnonzero(begins), append=size)
    return Runs(words, lasts - lengths + 1, lasts, sizes)


def tiles_of(contexts: np.ndarray, start_mark: int, cuts: np.ndarray | slice = slice(0)) -> Tiles:
    """Cut the runs to their usual length, and at `cuts`. Spare tiles give like batches one shape."""
    size, (lengths, begins) = len(contexts), _lengths_and_beginnings(contexts, start_mark)
    sizes = np.diff(np.flatnonzero(begins), append=size)
    usual = max(int((examples_by_size := np.bincount(sizes, sizes, 1)).argmax()), 1)
    if 2 * examples_by_size.max() < size:  # These are no spans of training, but records of any lengths.
        usual = 2 ** math.ceil(math.log2(sizes.mean()))
    length, examples = math.ceil(usual / math.ceil(usual / LONGEST_RUN)), np.arange(size)
    begins[cuts] = True
    within = (examples - np.maximum.accumulate(examples * begins)) % length
    firsts, room = np.flatnonzero(within == 0), size // length * 9 // 8 + 4
    firsts = np.pad(firsts, (0, -len(firsts) % room), "edge")
    members = np.minimum(firsts[:, None] + np.arange(length), size - 1)
    words = np.hstack([contexts[firsts, :0:-1], contexts[members, 0]])
    return Tiles(words, members, (np.cumsum(within == 0) - 1) * length + within, lengths)


def followers_of(contexts: np.ndarray, longest: int) -> np.ndarray:
    """Find the words that followed when a context's last word was last seen, and its last two, and so on.

    Return their ages as (longest, examples). The nearest word's age is 0, and -1 stands for no such word.
    """
    ages = np.empty((longest, len(contexts)), np.int64)
    matches = np.ones(contexts.shape, bool)
    for back in range(longest):
        matches = matches[:, :-1] & (contexts[:, back + 1 :] == contexts[:, back, None])
        ages[back] = np.where(matches.any(1), matches.argmax(1), -1)
    return ages


class LeadIn:
    """A lead-in stands in for the earlier text when a network that crosses records scores a record alone.

    Such a network has hardly met padding. Its averages would hold only the record's first few words, and it
    would expect those again so strongly that it could do worse than a unigram model. The lead-in's words are
    spread evenly over the training frequencies. Stored models' scores depend on them.
    """

    def __init__(self, counts: np.ndarray, length: int) -> None:
        edges = np.cumsum(counts[END + 1 :])
        points = np.arange(1, length + 1) * _GOLDEN_RATIO % 1 * edges[-1]
        self._words = END + 1 + edges[:-1].searchsorted(points, side="right")
        self._start_mark = len(counts)

    def applied(self, contexts: np.ndarray) -> np.ndarray:
        """Keep the nearest word of each context's padding, and put the lead-in beyond it."""
        places = np.arange(-contexts.shape[1], 0) + padding_of(contexts, self._start_mark)[:, None] - 1
        return np.where(places >= 0, self._words.take(places, mode="clip"), contexts)
