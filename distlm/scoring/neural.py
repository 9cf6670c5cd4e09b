"""A stored network: whole, or one vocabulary shard of it."""

import os
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from distlm.config.schema import SoftmaxConfig
from distlm.corpus.examples import Examples
from distlm.corpus.vocabulary import END, Vocabulary
from distlm.errors import UserError
from distlm.model.parameter import NONE, Parameter
from distlm.model.stored_network import StoredNetwork
from distlm.model.tuned import TunedHidden, denormals_flushed
from distlm.parallel.mesh import Axis
from distlm.scoring.models import Terms
from distlm.softmax.exact import ExactSoftmax
from distlm.softmax.tiling import SCORED_TOGETHER
from distlm.storage import Folder

_FAST_BATCH = 1024
_LANES = 32  # kernels round the last, partial block of a batch differently, so no batch has one

# OpenMP's threads do not survive a fork, and a child that waited for them would hang.
os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


class Network:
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


class NeuralModel(Network):
    """Every member of `axis` holds its share of the features and output rows, and gets the same calls."""

    def __init__(self, stored: StoredNetwork, axis: Axis | None = None) -> None:
        super().__init__(stored)
        self._axis = axis = axis or Axis()
        size, config = stored.vocab_size, stored.config
        self._hidden = TunedHidden(config).requires_grad_(False)
        for name, weight in self._hidden.named_parameters():
            stored.read_into(f"hidden.{name}", range(len(weight)), weight)

        def table(name: str, total: int, width: int) -> Parameter:
            rows = axis.share(total)
            values = stored.read_into(name, rows, torch.empty(len(rows), width))
            return Parameter(name, values, rows, total, NONE)

        counts = stored.counts()
        self._features = table("features", size + 1, config.features)
        self._output = ExactSoftmax(
            SoftmaxConfig(), table("output", size, self._hidden.width + 1), axis, counts
        )
        self._rows = np.argsort(stored.read("output.words", size, dtype=torch.int64).numpy())
        if axis.size == 1:  # training never reads the end mark's features, so they can be the average word's
            shares = np.where(np.arange(size) == END, 0, counts) / max(counts[END + 1 :].sum(), 1)
            self._features.value[END] = torch.from_numpy(np.einsum("w,wf", shares, self.input_vectors()))

    def terms(self, examples: Examples) -> Terms:
        """The network runs once for each distinct context."""
        contexts, which = _distinct(examples.contexts)
        by_context, ends = np.argsort(which), np.concatenate([[0], np.cumsum(np.bincount(which))])
        logits, normalisers = np.empty(examples.size), np.empty(len(contexts))
        with denormals_flushed():
            for batch in _batches(0, len(contexts), SCORED_TOGETHER):
                states = self._states(contexts[batch])
                normalisers[batch] = self._output.log_normalisers(states)[: batch.stop - batch.start].numpy()
                for part in _batches(ends[batch.start], ends[batch.stop], _FAST_BATCH):
                    its = by_context[part]
                    theirs = states.index_select(0, torch.from_numpy(which[its] - batch.start))
                    logits[its] = self._output.logits(theirs, self._rows[examples.targets[its]]).numpy()
        return Terms(logits - normalisers[which], normalisers[which])

    def input_vectors(self) -> np.ndarray:
        """By word: (V, features)."""
        return self._features.value[:-1].numpy()

    def output_vectors(self) -> np.ndarray:
        """By word, without the biases."""
        return self._output.table.value.numpy()[self._rows, :-1]

    def _states(self, contexts: np.ndarray) -> Tensor:
        """With some more at the end, to fill the last block."""
        words, own = (
            contexts.take(np.arange(-(-len(contexts) // _LANES) * _LANES), 0, mode="clip"),
            self._features,
        )
        x = own.value.index_select(
            0, torch.from_numpy(words.ravel() - own.rows.start).clamp_(0, len(own.rows) - 1)
        )
        if self._axis.size > 1:
            x[torch.from_numpy((words < own.rows.start) | (words >= own.rows.stop)).ravel()] = 0
        return self._hidden(self._axis.sum(x).view(len(words), -1))


class FastNeuralModel(NeuralModel):
    """Takes the normaliser to be 1, and so reads one output row a token."""

    def __init__(self, stored: StoredNetwork) -> None:
        if not stored.is_self_normalised:
            raise UserError(
                f"{stored.folder} was not trained for fast scoring; "
                "score it exactly, or train with softmax.normaliser_penalty=0.3"
            )
        super().__init__(stored)

    def log_probs(self, examples: Examples) -> np.ndarray:
        found = np.empty(examples.size)
        for batch in _batches(0, examples.size, _FAST_BATCH):
            states = self._states(examples.contexts[batch])[: batch.stop - batch.start]
            found[batch] = self._output.logits(states, self._rows[examples.targets[batch]]).numpy()
        return np.minimum(found, 0)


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
