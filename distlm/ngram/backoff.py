"""A back-off model is the form of n-gram model that ARPA files hold.

A word's probability is that of the longest n-gram that ends in it, times the back-off weight of every longer
context.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from distlm.data.examples import Examples
from distlm.data.vocabulary import UNKNOWN
from distlm.ngram.trie import Arrays, Trie, flatten_levels, levels_of


@dataclass
class Backoff:
    trie: Trie
    logs: list[np.ndarray]
    """These are the log probabilities in nats, by level and node."""
    backoffs: list[np.ndarray]
    """These are the log back-off weights of the n-grams as contexts, for every level but the last.

    An n-gram that is no other's context has a weight of -0, so that a decoder's state can leave it out.
    """
    pooled: list[np.ndarray] = field(default_factory=list)
    """After `pool_unknown`, these are the unknown word's log probabilities, indexed like `backoffs`."""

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

    def pool_unknown(self, words: np.ndarray) -> Self:
        """Return a copy whose unknown word has the total probability of `words`, a mask over level 0."""
        probs, pooled = np.exp(self.logs[0], dtype=np.float64), []
        mass = np.array([probs[words].sum()])  # There is one mass for each context.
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
                pooled.append(floored_log(mass))
        return replace(self, logs=[unigrams, *self.logs[1:]], pooled=pooled)

    def arrays(self) -> Arrays:
        return self.trie.arrays() | flatten_levels(logs=self.logs, backoffs=self.backoffs, pooled=self.pooled)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        model = cls(
            Trie.from_arrays(arrays), *(levels_of(arrays, name) for name in ("logs", "backoffs", "pooled"))
        )
        if "keys.0" in arrays:  # In format 1, the sign of a weight of 0 means nothing.
            contexts = itertools.islice(model.trie.contexts(), 1, None)
            model.backoffs = list(map(with_signed_zeros, model.backoffs, contexts))
        return model


def with_signed_zeros(backoffs: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Return the weights with -0 for each 0, except at the nodes that are contexts of the level above."""
    signed = np.where(backoffs == 0, np.float32(-0.0), backoffs)
    signed[contexts] += 0
    return signed


def floored_log(values: np.ndarray) -> np.ndarray:
    """Return logarithms, with 0 taken as 1e-99 as it is in ARPA files."""
    return np.log(np.maximum(values, 1e-99)).astype(np.float32)
