"""Fit mixing weights by EM. They depend on how often the context occurred in training."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from distlm.data.vocabulary import END
from distlm.ngram.trie import Arrays, Trie, flatten_levels, levels_of


@dataclass
class ContextCounts:
    """This records how often each context was followed by a word."""

    trie: Trie
    totals: list[np.ndarray]
    """These are indexed by level and node. The trie may have more levels."""

    @classmethod
    def of(cls, trie: Trie, counts: list[np.ndarray]) -> Self:
        """Take the totals from the counts of the contexts. The start mark occurs as often as the end mark."""
        return cls(trie, [np.append(counts[0][:-1], counts[0][END]), *counts[1:]])

    @cached_property
    def tokens(self) -> int:
        return int(self.totals[0][:-1].sum())

    @property
    def bin_count(self) -> int:
        return math.ceil(math.log(self.tokens)) + 1

    def bins(self, contexts: np.ndarray) -> np.ndarray:
        """Return the paper's bin, q = ceil(-log((1 + the context's count) / training tokens))."""
        seen = np.zeros(len(contexts), np.int64)
        for level, (rows, nodes) in enumerate(self.trie.walk(list(contexts.T[: len(self.totals)]))):
            is_whole = (self.trie.words[level][nodes] == self.trie.vocab_size) | (
                level + 1 == len(self.totals)
            )
            seen[rows] = self.totals[level][nodes] * is_whole
        return np.clip(np.ceil(-np.log((1 + seen) / self.tokens)), 0, self.bin_count - 1).astype(np.int64)

    def arrays(self) -> Arrays:
        return self.trie.arrays() | flatten_levels(totals=self.totals)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(Trie.from_arrays(arrays), levels_of(arrays, "totals"))


def fit_weights(probs: np.ndarray, bins: np.ndarray, bin_count: int, rounds: int) -> np.ndarray:
    """Fit weights, (bins, parts), to each part's probabilities, (parts, examples).

    Every bin has one pseudo-example that the parts share equally, so that no weight is ever 0.
    """
    weights = np.full((bin_count, len(probs)), 1 / len(probs))
    for _ in range(rounds):
        shares = weights[bins].T * probs
        shares /= shares.sum(0)
        weights = np.stack([np.bincount(bins, each, bin_count) for each in shares], 1) + 1 / len(probs)
        weights /= weights.sum(1, keepdims=True)
    return weights
