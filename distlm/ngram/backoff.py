"""A back-off model is the form of n-gram model that ARPA files hold.

A word's probability is that of the longest n-gram that ends in it, times the back-off weight of every longer
context. `Backoff` scores a batch of any examples, and `Reader` scores consecutive words in one compiled call.
"""

import itertools
import threading
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from distlm.data.examples import Examples
from distlm.data.vocabulary import UNKNOWN
from distlm.kernels.tries import score_words
from distlm.ngram.trie import Arrays, Trie, flatten_levels, levels_of

_MOST_WORDS = 2**13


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


class _Buffers(threading.local):
    """Each thread has its own arguments for the kernel. A memoryview is the quickest way to one number."""

    def __init__(self, model: Backoff) -> None:
        found, lengths, targets = np.zeros(_MOST_WORDS), *np.zeros((2, _MOST_WORDS), np.int64)
        state, request = np.zeros(len(model.backoffs) + 1, np.int64), np.zeros(2, np.int64)
        levels = model.trie.words, model.trie.firsts, model.logs, model.backoffs
        call = score_words.bound_to(found, lengths, state, targets, request, *levels)
        self.for_one = call, found.data, lengths.data, state.data.cast("B"), targets.data, request.data
        self.for_many = call, found, state.data.cast("B"), targets, request.data


class Reader:
    """A context is the bytes of the kernel's state, or None if it is empty."""

    def __init__(self, model: Backoff) -> None:
        self._model, self._buffers, self.is_pooled = model, _Buffers(model), bool(model.pooled)
        state, self._start_mark = np.zeros(len(model.backoffs) + 1, np.int64), model.trie.vocab_size
        self._empty = state.tobytes()
        state[0] = self._start_mark + 1
        self.start = state.tobytes() if model.backoffs else None

    def step(self, context: bytes | None, word: int) -> tuple[float, int, bytes | None]:
        """Return a word's log probability, its n-gram's length, and the context after it."""
        call, found, lengths, state, targets, request = self._buffers.for_one
        state[:], targets[0], request[0], request[1] = context or self._empty, word, 1, -1
        call()
        after = state.tobytes()
        return found[0], lengths[0], None if after == self._empty else after

    def of_records(self, ids: np.ndarray, is_marked: bool) -> np.ndarray:
        """Return the log probabilities of records with end marks, each perhaps after a start mark."""
        call, found, state, targets, request = self._buffers.for_many
        state[:], request[1] = (
            (self.start or self._empty, self._start_mark) if is_marked else (self._empty, -1)
        )
        result = np.empty(len(ids))
        for start in range(0, len(ids), _MOST_WORDS):
            part = ids[start : start + _MOST_WORDS]
            request[0] = size = len(part)
            targets[:size] = part
            call()
            result[start : start + size] = found[:size]
        return result

    def pooled(self, context: bytes | None) -> float:
        """Return the unknown word's log probability, for a model that has pooled other words with it."""
        nodes = np.trim_zeros(np.frombuffer(context or b"", np.int64))
        return float(self._model.pooled[len(nodes) - 1][nodes[-1] - 1])
