"""A model in the form that ARPA files have.

A word's probability is that of the longest n-gram that ends in it, times the back-off weight of every
longer context.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from distlm.corpus.examples import Examples
from distlm.corpus.vocabulary import UNKNOWN
from distlm.ngram.trie import Arrays, Trie, levels_of, named


@dataclass
class Backoff:
    trie: Trie
    logs: list[np.ndarray]
    """By level and node: the log probability, in nats."""
    backoffs: list[np.ndarray]
    """By level but the last, and node: the log weight of the n-gram as a context."""
    pooled: list[np.ndarray] = field(default_factory=list)
    """Like `backoffs`, if there is any: the log probability of the unknown word in that context."""

    def log_probs(self, examples: Examples) -> np.ndarray:
        context = list(examples.contexts.T[: self.trie.order - 1])
        found, matched = np.zeros(examples.size), np.zeros(examples.size, np.int32)
        for level, (rows, nodes) in enumerate(self.trie.walk([examples.targets, *context])):
            found[rows], matched[rows] = self.logs[level][nodes], level
        for level, (rows, nodes) in enumerate(self.trie.walk(context)):
            found[rows] += np.where(matched[rows] <= level, self.backoffs[level][nodes], 0)
            if self.pooled:
                unknown = examples.targets[rows] == UNKNOWN
                found[rows[unknown]] = self.pooled[level][nodes[unknown]]
        return found

    def pooling(self, words: np.ndarray) -> Self:
        """The model in which the unknown word has the probability of all of `words`, a mask over level 0."""
        probs, pooled = np.exp(self.logs[0], dtype=np.float64), []
        mass = np.array([probs[words].sum()])  # by context
        unigrams = self.logs[0].copy()
        unigrams[UNKNOWN] = np.log(mass[0])
        for level, contexts in enumerate(self.trie.contexts()):
            if level:
                parents, size = self.trie.parents(level), len(self.logs[level - 1])
                words = words[parents]
                lower = probs[parents]
                probs = np.exp(self.logs[level], dtype=np.float64)
                own, replaced = (np.bincount(contexts[words], each[words], size) for each in (probs, lower))
                rest = np.maximum(mass[self.trie.parents(level - 1)] - replaced, 0)
                mass = own + np.exp(self.backoffs[level - 1], dtype=np.float64) * rest
                pooled.append(logs_of(mass))
        return replace(self, logs=[unigrams, *self.logs[1:]], pooled=pooled)

    def arrays(self) -> Arrays:
        return named(keys=self.trie.keys, logs=self.logs, backoffs=self.backoffs, pooled=self.pooled)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        keys, *rest = (levels_of(arrays, name) for name in ("keys", "logs", "backoffs", "pooled"))
        return cls(Trie(keys), *rest)


def logs_of(values: np.ndarray) -> np.ndarray:
    """With 1e-99 for 0, as in ARPA files."""
    return np.log(np.maximum(values, 1e-99)).astype(np.float32)
