"""These classes score text with a stored network, either whole or as one vocabulary shard."""

import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distlm.config.schema import SoftmaxConfig
from distlm.data.examples import Examples, examples_at, reach_of
from distlm.data.vocabulary import END, Vocabulary, load_counts
from distlm.errors import UserError
from distlm.model.compiled.tabulated import TabulatedLogits, can_tabulate
from distlm.model.devices import denormals_flushed, to_device
from distlm.model.features import Features
from distlm.model.features.spelling import Spelling
from distlm.model.network import assemble
from distlm.model.stored import StoredNetwork
from distlm.parallel.mesh import Axis, Mesh
from distlm.randomness import generator
from distlm.store.folder import Folder

_EXACT_BATCH, _FAST_BATCH, _TABULATED_WORDS, _DISTRIBUTION_VALUES = 512, 1024, 2**13, 2**22
_GPU_BATCHES = 16  # A GPU takes so many of those batches at once.
_LARGEST_MEAN, _LARGEST_DEVIATION = 0.2, 0.5
"""Fast scoring accepts this much log normaliser, in nats. A mean of 0.2 moves a perplexity by a fifth."""
_SAMPLED_WORDS, _FEWEST_SAMPLED_TEXTS, _MOST_SAMPLED_TEXTS = 16, 4, 16

# OpenMP's threads do not survive a fork, and a child that waited for them would hang.
os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


class NotNormalised(UserError):
    pass


class Terms(NamedTuple):
    """Each field holds one value for each example, in nats."""

    log_probs: np.ndarray
    log_normalisers: np.ndarray


class NeuralModelBase:
    """This base is shared by a network in this process and a network that is spread over workers."""

    def __init__(self, stored: StoredNetwork) -> None:
        self.stored, self.order, self.reach = stored, stored.config.order, reach_of(stored.config)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of_model(self.stored)

    def terms(self, examples: Examples) -> Terms:
        raise NotImplementedError

    def states(self, contexts: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def log_probs(self, examples: Examples) -> np.ndarray:
        return self.terms(examples).log_probs

    def matched(self, examples: Examples) -> np.ndarray:
        contexts, start = examples.contexts, self.stored.vocab_size
        return 1 + ((contexts != END) & (contexts != start)).sum(1) + (contexts[:, -1] == start)

    def save(self, folder: Folder) -> None:
        self.stored.copy_to(folder, self.vocabulary.stored())


class NeuralModel(NeuralModelBase):
    """Each worker on `axis` holds its share of the features and output rows, and must get the same calls.

    The features stay on the host, and the rest of the network is on the stored model's device.
    """

    tabulated: TabulatedLogits | None = None

    def __init__(self, stored: StoredNetwork, axis: Axis | None = None) -> None:
        super().__init__(stored)
        self._axis = axis = axis or Axis()
        size, config = stored.vocab_size, stored.config
        counts, softmax = load_counts(stored.folder), SoftmaxConfig(stored.softmax)
        mesh, self._packed = Mesh(axis, Axis()), None
        if config.fast and config.ngram_rows:
            self._packed, config = stored.packed_ngrams(), replace(config, ngram_rows=0)
        network = assemble(config, softmax, stored, counts, lambda: self.vocabulary.words, mesh, True)
        features, self._encoder, self._output = network.features, network.encoder, network.output
        self._encode, self._lead_in = network.encoding(self._packed), network.lead_in
        for parameter in network.parameters:
            parameter.marker = None  # Stored rows have no deferred weight decay.
        self._rows = np.argsort(stored.read("output.words", size, dtype=torch.int64).numpy())
        self._own = axis.share(size + 1)
        self.spelling = next((each for each in features.sources if isinstance(each, Spelling)), None)
        self._tabulate = partial(tabulated, features, size + 1, self._own, config.features)
        self._extra, self._device = np.empty(0), torch.device(stored.device)
        self._together = 1 if stored.device == "cpu" else _GPU_BATCHES
        if axis.size == 1:  # Training never reads the end mark's features, so they are set to the average.
            shares = np.where(np.arange(size) == END, 0, counts) / max(counts[END + 1 :].sum(), 1)
            self._features[END] = torch.from_numpy(np.einsum("w,wf", shares, self.input_vectors()))

    @cached_property
    def _features(self) -> Tensor:
        """This collective waits for its first use, so that a shard that fails to load holds up no other."""
        table = self._tabulate()
        del self._tabulate
        return table

    def terms(self, examples: Examples) -> Terms:
        """Score the examples, running the network only once for each distinct context."""
        contexts, which = _distinct(examples.contexts)
        by_context = np.argsort(which, kind="stable")
        ends = np.concatenate([[0], np.cumsum(np.bincount(which))])
        logits, normalisers = np.empty(examples.size), np.empty(len(contexts))
        with denormals_flushed():
            for batch in _batches(0, len(contexts), _EXACT_BATCH * self._together):
                states = self._states(contexts[batch])
                normalisers[batch] = self._output.log_normalisers(states).numpy(force=True)
                for part in _batches(ends[batch.start], ends[batch.stop], _FAST_BATCH * self._together):
                    chosen = by_context[part]
                    rows = self._rows[examples.targets[chosen]]
                    found = self._output.logits(states, rows, which[chosen] - batch.start)
                    logits[chosen] = found.numpy(force=True)
        return Terms(logits - normalisers[which], normalisers[which])

    def log_probs(self, examples: Examples) -> np.ndarray:
        if examples.is_one_context and self._axis.size == 1:
            return self.every_log_prob(examples.contexts[0])[examples.targets].astype(np.float64)
        return self.terms(examples).log_probs

    def every_log_prob(self, context: np.ndarray) -> np.ndarray:
        """Return the log probabilities after one context, by word id, as float32."""
        with denormals_flushed():
            by_row = self._normalised(self._output.every_logit(self._states(context[None])[0]))
        return by_row.numpy(force=True).take(self._rows, mode="clip")

    def _normalised(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(0)

    def normalised_states(self, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what scoring any word after each context needs: the states and their log normalisers."""
        with denormals_flushed():
            states = self._states(contexts)
            if len(states) == 1 and self._output.is_flat:  # A sweep would compute 16 states.
                normalisers = self._output.every_logit(states[0]).logsumexp(0, keepdim=True)
            else:
                normalisers = self._output.log_normalisers(states)
            return states.numpy(force=True), normalisers.numpy(force=True)

    def log_probs_after(self, states: np.ndarray, normalisers: np.ndarray, words: np.ndarray) -> np.ndarray:
        if len(words) == 1 and self._output.is_flat:  # A kernel's call would take ten times as long.
            row = self._output.table.value[self._rows[words[0]]].numpy(force=True)
            return np.array([min(float(row[:-1] @ states[0] + row[-1]) - float(normalisers[0]), 0.0)])
        logits = self._output.logits(to_device(states, self._device), self._rows[words]).numpy(force=True)
        return np.minimum(logits - normalisers.astype(np.float64), 0)

    def distributions(self, contexts: np.ndarray) -> Iterator[np.ndarray]:
        """Yield every word's probability after each context, in blocks of shape (contexts, V)."""
        for batch in _batches(0, len(contexts), max(1, _DISTRIBUTION_VALUES // len(self._rows))):
            with denormals_flushed():
                by_row = self._output.distributions(self._states(contexts[batch]))
            yield by_row.numpy(force=True).take(self._rows, axis=1)

    def sampled_log_normalisers(self) -> np.ndarray:
        """Return the log normalisers along a few short texts that the model writes, the same each time.

        Each text starts from words drawn by their frequency. A large vocabulary gets fewer texts.
        """
        size, start, counts = self.stored.vocab_size, self.order - 1, load_counts(self.stored.folder)
        texts = min(max(_DISTRIBUTION_VALUES // size, _FEWEST_SAMPLED_TEXTS), _MOST_SAMPLED_TEXTS)
        random, length, found = generator(("log normalisers",)), start + _SAMPLED_WORDS, []
        tokens = random.choice(size, texts * length, p=counts / counts.sum())
        for place in range(start, length):
            positions = np.arange(texts) * length + place
            contexts = examples_at(tokens, positions, size, self.reach).contexts
            probs = np.concatenate(list(self.distributions(contexts)))
            sums = probs.cumsum(1)
            tokens[positions] = words = (sums < random.random_sample((texts, 1)) * sums[:, -1:]).sum(1)
            logits = self._output.logits(self._states(contexts), self._rows[words]).numpy(force=True)
            found.append(logits - np.log(probs[np.arange(texts), words]))
        return np.concatenate(found)

    def extended(self, features: np.ndarray) -> Self:
        """Return a copy that also knows new context words, whose ids follow the start mark's."""
        more = copy.copy(self)
        more._extra, more.tabulated = features, None
        return more

    def input_vectors(self) -> np.ndarray:
        """Return the features by word id, with shape (V, features)."""
        return self._features[:-1].numpy()

    def output_vectors(self) -> np.ndarray:
        """Return the output rows by word id, without the biases."""
        return self._output.vectors().numpy(force=True)[self._rows]

    def states(self, contexts: np.ndarray) -> np.ndarray:
        """Return what the output layer reads after each context, with shape (contexts, width)."""
        with denormals_flushed():
            batches = _batches(0, max(len(contexts), 1), _FAST_BATCH * self._together)
            return np.concatenate([self._states(contexts[batch]).numpy(force=True) for batch in batches])

    def _states(self, contexts: np.ndarray) -> Tensor:
        return self._encode(contexts, self._look_up)

    def _look_up(self, words: np.ndarray) -> Tensor:
        rows, held = words.ravel() - self._own.start, len(self._own)
        x = self._features.numpy().take(rows, 0, mode="clip")
        if self._axis.size > 1:
            x[(rows < 0) | (rows >= held)] = 0
        elif len(self._extra):
            x[rows >= held] = self._extra[rows[rows >= held] - held]
        return self._axis.sum(to_device(x, self._device)).view(len(words), words.shape[1] * x.shape[1])


class FastNeuralModel(NeuralModel):
    """This model assumes that the normaliser is 1, so it reads only one output row for each token."""

    is_approximate = True

    def __init__(self, stored: StoredNetwork) -> None:
        super().__init__(stored)
        sample = self.sampled_log_normalisers()
        mean, deviation = sample.mean(), sample.std()
        if not (abs(mean) <= _LARGEST_MEAN and deviation <= _LARGEST_DEVIATION):
            raise NotNormalised(
                f"fast scoring takes the log normaliser as 0, but that of {stored.folder} is about "
                f"{mean:+.2f} nats, with a standard deviation of {deviation:.2f}; "
                "score it exactly, or train with softmax.normalizer_penalty=0.3 or more, or for longer"
            )
        is_plain = self._output.is_flat and (self._packed or not stored.config.ngram_rows)
        if is_plain and stored.device == "cpu" and can_tabulate(encoder := self._encoder, self._packed):
            tables = self._features.numpy(), self._output.table.value.numpy()[self._rows]
            self.tabulated = TabulatedLogits(encoder, *tables, load_counts(stored.folder), self._packed)

    def _normalised(self, logits: Tensor) -> Tensor:
        return logits.clamp_(max=0)

    def normalised_states(self, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._states(contexts).numpy(force=True), np.zeros(len(contexts))

    def log_probs(self, examples: Examples) -> np.ndarray:
        if examples.is_one_context:
            return super().log_probs(examples)
        if self.tabulated:
            return self.tabulated.of_contexts(self._lead_in(examples.contexts), examples.targets)
        found, rows = np.empty(examples.size), self._rows[examples.targets]
        for batch in _batches(0, examples.size, _FAST_BATCH * self._together):
            states = self._states(examples.contexts[batch])
            found[batch] = self._output.logits(states, rows[batch]).numpy(force=True)
        return np.minimum(found, 0, out=found)


def tabulated(features: Features, total: int, own: range, width: int) -> Tensor:
    """Tabulate the features of the ids in `own`. Lookups are collective, so each shard asks for every id."""
    table = torch.empty(len(own), width, dtype=torch.float32)
    for batch in _batches(0, total, _TABULATED_WORDS):
        ids = np.arange(batch.start, batch.stop)
        held = torch.from_numpy((ids >= own.start) & (ids < own.stop))
        table[torch.from_numpy(ids - own.start)[held]] = features.of_words(ids).cpu()[held]
    return table


def _batches(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(at, min(at + size, stop)) for at in range(start, stop, size))


def _distinct(contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows in order of appearance, which keeps runs together, and each row's index."""
    if contexts.strides[0] == 0:  # One context has been broadcast.
        return contexts[:1], np.zeros(len(contexts), np.int64)
    rows = np.ascontiguousarray(contexts)
    keys = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(rows[:1].nbytes or 1), len(rows), [None, pa.py_buffer(rows)]
    )
    which = keys.dictionary_encode().indices.to_numpy().astype(np.int64)
    return rows[np.flatnonzero(np.diff(np.maximum.accumulate(which), prepend=-1))], which
