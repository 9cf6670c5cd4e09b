"""A stored network: whole, or one vocabulary shard of it."""

import copy
import os
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from distlm.config.schema import SoftmaxConfig
from distlm.corpus.examples import Examples
from distlm.corpus.vocabulary import END, Vocabulary
from distlm.errors import UserError
from distlm.network.assembly import assemble
from distlm.network.features.lookup import Features
from distlm.network.features.spelling import Spelling
from distlm.network.softmax.tiling import SCORED_TOGETHER
from distlm.network.stored import StoredNetwork
from distlm.network.tuned import denormals_flushed
from distlm.parallel.mesh import Axis
from distlm.store.folder import Folder

_FAST_BATCH, _TABULATED_WORDS, _DISTRIBUTION_VALUES = 1024, 2**13, 2**22
_LANES = 32  # kernels round the last, partial block of a batch differently, so no batch has one

# OpenMP's threads do not survive a fork, and a child that waited for them would hang.
os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


class Terms(NamedTuple):
    """Each is (examples,), in nats."""

    log_probs: np.ndarray
    log_normalisers: np.ndarray


class NeuralModelBase:
    """What any way of running a stored network has in common."""

    def __init__(self, stored: StoredNetwork) -> None:
        self.stored, self.order = stored, stored.config.order

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.stored.vocabulary()

    def terms(self, examples: Examples) -> Terms:
        raise NotImplementedError

    def log_probs(self, examples: Examples) -> np.ndarray:
        return self.terms(examples).log_probs

    def matched(self, examples: Examples) -> np.ndarray:
        contexts, start = examples.contexts, self.stored.vocab_size
        return 1 + ((contexts != END) & (contexts != start)).sum(1) + (contexts[:, -1] == start)

    def save(self, folder: Folder) -> None:
        self.stored.copy_to(folder)


class NeuralModel(NeuralModelBase):
    """Every member of `axis` holds its share of the features and output rows, and gets the same calls."""

    def __init__(self, stored: StoredNetwork, axis: Axis | None = None) -> None:
        super().__init__(stored)
        self._axis = axis = axis or Axis()
        size, config = stored.vocab_size, stored.config
        counts, softmax = stored.counts(), SoftmaxConfig(stored.softmax)
        network = assemble(config, softmax, stored, counts, lambda: self.vocabulary.words, axis, True)
        features, self._encoder, _, self._output = network
        for parameter in network.parameters:
            parameter.marker = None  # stored rows owe no decay
        self._rows = np.argsort(stored.read("output.words", size, dtype=torch.int64).numpy())
        self._own = axis.share(size + 1)
        self.spelling = next((each for each in features.sources if isinstance(each, Spelling)), None)
        self._features = tabulated(features, size + 1, self._own, config.features)
        self._extra = torch.empty(0)
        if axis.size == 1:  # training never reads the end mark's features, so they can be the average word's
            shares = np.where(np.arange(size) == END, 0, counts) / max(counts[END + 1 :].sum(), 1)
            self._features[END] = torch.from_numpy(np.einsum("w,wf", shares, self.input_vectors()))

    def terms(self, examples: Examples) -> Terms:
        """The network runs once for each distinct context."""
        contexts, which = _distinct(examples.contexts)
        by_context = np.argsort(which, kind="stable")
        ends = np.concatenate([[0], np.cumsum(np.bincount(which))])
        logits, normalisers = np.empty(examples.size), np.empty(len(contexts))
        with denormals_flushed():
            for batch in _batches(0, len(contexts), SCORED_TOGETHER):
                states = self._states(contexts[batch])
                normalisers[batch] = self._output.log_normalisers(states)[: batch.stop - batch.start].numpy()
                for part in _batches(ends[batch.start], ends[batch.stop], _FAST_BATCH):
                    its = by_context[part]
                    rows = self._rows[examples.targets[its]]
                    logits[its] = self._output.logits(states, rows, which[its] - batch.start).numpy()
        return Terms(logits - normalisers[which], normalisers[which])

    def distributions(self, contexts: np.ndarray) -> Iterator[np.ndarray]:
        """Every word's probability after each context, some contexts at a time: (contexts, V)."""
        for batch in _batches(0, len(contexts), max(1, _DISTRIBUTION_VALUES // len(self._rows))):
            with denormals_flushed():
                by_row = self._output.distributions(self._states(contexts[batch])[: batch.stop - batch.start])
            yield by_row.numpy().take(self._rows, axis=1)

    def extended(self, features: np.ndarray) -> Self:
        """With more words for contexts, whose ids follow the start mark's."""
        more = copy.copy(self)
        more._extra = torch.from_numpy(features)
        return more

    def input_vectors(self) -> np.ndarray:
        """By word: (V, features)."""
        return self._features[:-1].numpy()

    def output_vectors(self) -> np.ndarray:
        """By word, without the biases."""
        return self._output.vectors().numpy()[self._rows]

    def _states(self, contexts: np.ndarray) -> Tensor:
        """With some more at the end, to fill the last block."""
        filled = contexts.take(np.arange(-(-len(contexts) // _LANES) * _LANES), 0, mode="clip")
        rows = torch.from_numpy(filled.ravel() - self._own.start)
        x = self._features.index_select(0, rows.clamp(0, len(self._own) - 1))
        if self._axis.size > 1:
            x[(rows < 0) | (rows >= len(self._own))] = 0
        elif len(self._extra):
            x[rows >= len(self._own)] = self._extra[rows[rows >= len(self._own)] - len(self._own)]
        return self._encoder(self._axis.sum(x).view(len(filled), -1))


class FastNeuralModel(NeuralModel):
    """Takes the normaliser to be 1, and so reads one output row a token."""

    def __init__(self, stored: StoredNetwork) -> None:
        if not stored.is_self_normalised:
            raise UserError(
                f"{stored.folder} was not trained for fast scoring; "
                "score it exactly, or train with softmax.normalizer_penalty=0.3"
            )
        super().__init__(stored)

    def log_probs(self, examples: Examples) -> np.ndarray:
        found = np.empty(examples.size)
        for batch in _batches(0, examples.size, _FAST_BATCH):
            states = self._states(examples.contexts[batch])[: batch.stop - batch.start]
            found[batch] = self._output.logits(states, self._rows[examples.targets[batch]]).numpy()
        return np.minimum(found, 0)


def tabulated(features: Features, total: int, own: range, width: int) -> Tensor:
    """The features of the ids `own`, whatever they are made of. Every shard asks for every id."""
    table = torch.empty(len(own), width)
    for batch in _batches(0, total, _TABULATED_WORDS):
        ids = np.arange(batch.start, batch.stop)
        held = torch.from_numpy((ids >= own.start) & (ids < own.stop))
        table[torch.from_numpy(ids - own.start)[held]] = features.of_words(ids).values[held]
    return table


def _batches(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(at, min(at + size, stop)) for at in range(start, stop, size))


def _distinct(contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and which of them each row is. Sorting whole rows takes ten times as long."""
    base, keys = int(contexts.max(initial=0)) + 1, np.zeros(len(contexts), np.int64)
    for words in contexts.T:
        if (int(keys.max(initial=0)) + 1) * base >= 2**63:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * base + words
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    return contexts[firsts], which
