"""Find word classes by exchange clustering (Kneser and Ney, 1993).

Each word in turn moves to the class that makes the text likeliest under a class bigram model. With N the
counts of class pairs and n those of classes, the log likelihood is sum N log N - 2 sum n log n.
"""

import logging
from typing import NamedTuple

import numpy as np

from distlm.data.vocabulary import END, UNKNOWN
from distlm.ngram.trie import Trie

_RARE = UNKNOWN + 1
"""This class holds the words too rare to place. The end mark and the unknown word each have their own."""
_MIN_OCCURRENCES = 3
_MAX_PASSES = 10
_CONVERGED_SHARE = 0.002  # Clustering stops once a pass moves no more than this share of the tokens.

log = logging.getLogger(__name__)


class _Neighbours(NamedTuple):
    """This lists each word's other neighbours on one side. Those of word w start at `edges[w]`."""

    edges: np.ndarray
    words: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, own: np.ndarray, others: np.ndarray, counts: np.ndarray, size: int) -> "_Neighbours":
        kept = np.flatnonzero(own != others)
        kept = kept[np.argsort(own[kept], kind="stable")]
        return cls(own[kept].searchsorted(np.arange(size + 1)), others[kept], counts[kept])

    def by_class(self, word: int, classes: np.ndarray, class_count: int) -> np.ndarray:
        span = slice(self.edges[word], self.edges[word + 1])
        return np.bincount(classes[self.words[span]], self.counts[span], class_count)


class Exchange:
    def __init__(self, trie: Trie, counts: list[np.ndarray], class_count: int) -> None:
        (words, pairs), vocab_size = counts, trie.vocab_size
        first, second = trie.words[1].astype(np.int64), trie.parents(1)
        first[first == vocab_size] = END  # Every word is then as often first as second.
        self._counts = words[:vocab_size]
        self._before = _Neighbours.of(second, first, pairs, vocab_size)
        self._after = _Neighbours.of(first, second, pairs, vocab_size)
        self._doubled = np.bincount(first, pairs * (first == second), vocab_size)

        ranked = np.argsort(-self._counts, kind="stable")
        self._movable = ranked[(ranked > UNKNOWN) & (self._counts[ranked] >= _MIN_OCCURRENCES)]
        size = min(class_count, _RARE + 1 + len(self._movable))
        self.classes = np.minimum(np.arange(vocab_size), _RARE)
        self.classes[self._movable] = np.minimum(_RARE + 1 + np.arange(len(self._movable)), size - 1)
        cells = self.classes[first] * size + self.classes[second]
        self._pairs = np.bincount(cells, pairs, size * size).reshape(size, size)
        self._totals = np.bincount(self.classes, self._counts, size)

    def make_pass(self) -> float:
        """Move each word to its best class, and return the share of the tokens that changed class."""
        before = self.classes.copy()
        for word in self._movable.tolist():
            sides = [
                each.by_class(word, self.classes, len(self._totals)) for each in (self._before, self._after)
            ]
            self._add(word, -1, *sides)
            self.classes[word] = _RARE + 1 + self._gains(word, *sides)[_RARE + 1 :].argmax()
            self._add(word, 1, *sides)
        return float(self._counts[before != self.classes].sum() / self._counts.sum())

    def _add(self, word: int, sign: int, before: np.ndarray, after: np.ndarray) -> None:
        own = self.classes[word]
        self._pairs[:, own] += sign * before
        self._pairs[own] += sign * after
        self._pairs[own, own] += sign * self._doubled[word]
        self._totals[own] += sign * self._counts[word]

    def _gains(self, word: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return the gain in log likelihood from adding a word, now in no class, to each class."""
        gains, same = -2 * _growth(self._totals, self._counts[word]), self._pairs.diagonal()
        for table, added in ((self._pairs, before), (self._pairs.T, after)):
            rows = np.flatnonzero(added)
            gains += _growth(table[rows], added[rows, None]).sum(0)
            gains[rows] -= _growth(same[rows], added[rows])  # The diagonal cell is counted once, below.
        return gains + _growth(same, before + after + self._doubled[word])


def word_classes(trie: Trie, counts: list[np.ndarray], class_count: int) -> np.ndarray:
    """Return each word's class from the bigram counts. No class is empty, and the end mark's is 0."""
    exchange = Exchange(trie, counts, class_count)
    for number in range(1, _MAX_PASSES + 1):
        moved = exchange.make_pass()
        log.info("clustering, pass %d: %.1f%% of the text changed class", number, 100 * moved)
        if moved <= _CONVERGED_SHARE:
            break
    return np.unique(exchange.classes, return_inverse=True)[1]


def _growth(counts: np.ndarray, added: np.ndarray) -> np.ndarray:
    """Return how much x log x grows when `added` is added to `counts`."""
    grown = counts + added
    return grown * np.log(np.maximum(grown, 1)) - counts * np.log(np.maximum(counts, 1))
