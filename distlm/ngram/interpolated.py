"""The paper's interpolated trigram, at any order, mixes the uniform with relative frequencies."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from distlm.data.examples import Examples
from distlm.ngram.trie import Arrays, Trie, flatten_levels, levels_of
from distlm.ngram.weights import ContextCounts, fit_weights

_EM_ROUNDS = 5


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
