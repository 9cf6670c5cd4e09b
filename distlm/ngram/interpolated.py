"""Mix distributions with weights, fitted by EM, that depend on how often the context occurred in training.

The paper's interpolated trigram, at any order, is such a mixture of the uniform and relative frequencies.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from distlm.data.examples import Examples
from distlm.data.vocabulary import END
from distlm.ngram.trie import Arrays, Trie, flatten_levels, levels_of

_EM_ROUNDS = 5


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
            starts_a_record = self.trie.words[level][nodes] == self.trie.vocab_size
            is_whole = starts_a_record | (level + 1 == len(self.totals))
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


@dataclass
class Interpolated:
    trie: Trie
    counts: list[np.ndarray]
    weights: np.ndarray
    """The shape is (bins, 1 + order): the uniform distribution comes first, then each order."""

    @classmethod
    def fitted(cls, trie: Trie, counts: list[np.ndarray], held_out: Examples) -> Self:
        model = cls(trie, counts, weights=np.empty(0))
        seen, frequencies = model._contexts, model._frequencies(held_out)
        weights = fit_weights(frequencies, seen.bins(held_out.contexts), seen.bin_count, _EM_ROUNDS)
        return replace(model, weights=weights)

    def log_probs(self, examples: Examples) -> np.ndarray:
        weights = self.weights[self._contexts.bins(examples.contexts)]
        return np.log((weights.T * self._frequencies(examples)).sum(0))

    @cached_property
    def _contexts(self) -> ContextCounts:
        return ContextCounts.of(self.trie, self.counts[: max(self.trie.order - 1, 1)])

    def _frequencies(self, examples: Examples) -> np.ndarray:
        """Return frequencies, (1 + order, examples). An unseen context uses its longest seen suffix."""
        order, context = self.trie.order, list(examples.contexts.T[: self.trie.order - 1])
        counts, totals = np.zeros((2, order + 1, examples.size))
        counts[0], totals[0], totals[1] = 1, self.trie.vocab_size, self._contexts.tokens
        for level, (rows, nodes) in enumerate(self.trie.walk([examples.targets, *context])):
            counts[level + 1, rows] = self.counts[level][nodes]
        for level, (rows, nodes) in enumerate(self.trie.walk(context)):
            totals[level + 2, rows] = self._contexts.totals[level][nodes]
        found = counts / np.maximum(totals, 1)
        for row in range(2, order + 1):
            np.copyto(found[row], found[row - 1], where=totals[row] == 0)
        return found

    def arrays(self) -> Arrays:
        return self.trie.arrays() | flatten_levels(counts=self.counts) | {"weights": self.weights}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(Trie.from_arrays(arrays), levels_of(arrays, "counts"), arrays["weights"])
