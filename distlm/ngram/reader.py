"""A reader scores consecutive words with a back-off model, in one compiled call."""

import threading

import numpy as np

from distlm.kernels.tries import score_words
from distlm.ngram.backoff import Backoff

_MOST_WORDS = 2**13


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
