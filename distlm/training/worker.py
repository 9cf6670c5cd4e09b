"""A worker carries out the loop's calls. Every worker gets the same calls in the same order."""

import os
import time
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch

from distlm.config.schema import TrainConfig
from distlm.corpus.batches import Batches
from distlm.corpus.dataset import Dataset
from distlm.corpus.examples import Examples
from distlm.network.features.rows import RowSource
from distlm.network.stored import StoredNetwork
from distlm.network.tuned import denormals_flushed
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Mesh, WorkerContext
from distlm.store.folder import Folder
from distlm.store.tensors import Piece
from distlm.training import state
from distlm.training.optimizers import OPTIMIZERS
from distlm.training.rare import CountFloor
from distlm.training.schedule import Schedule, validation_tokens
from distlm.training.shard import Shard
from distlm.training.updater import Updater
from distlm.training.writer import Writer

VALIDATION_BATCH = 512


class StepResults(NamedTuple):
    """One worker reports these for consecutive steps."""

    losses: list[float]
    """Each is summed over the examples of the worker's data shard."""
    seconds: list[float]


class Trainer(Protocol):
    """A benchmark needs only this much of a worker, so a baseline provides no more."""

    def train(self, steps: range) -> StepResults: ...

    def traffic(self) -> tuple[int | None, float | None]: ...


class Worker:
    def __init__(self, context: WorkerContext, config: TrainConfig, data: Dataset) -> None:
        set_up_torch(context.layout)
        data.mark_reachable()
        self._config, self._mesh, self._data = config, Mesh(context), data
        split = self._data.split("train", config.model.order)
        self._batches = Batches(split, config.train.batch_size, config.seed)
        self._schedule = Schedule(config, split.tokens)
        counts = data.counts()
        self._floor = CountFloor(counts, config.train.count_floor, config.seed)
        self._shard = Shard(config, counts, self._mesh, words=lambda: data.vocabulary().words)
        self._updater = Updater(self._shard.parameters, OPTIMIZERS[config.optimizer.name](), self._mesh.data)
        self._writer = Writer()

    def train(self, steps: range) -> StepResults:
        losses, seconds = [], []
        with denormals_flushed():
            for step in steps:
                start = time.perf_counter()
                losses.append(self._step(step))
                seconds.append(time.perf_counter() - start)
        return StepResults(torch.stack(losses).tolist(), seconds)

    def _step(self, step: int) -> torch.Tensor:
        with self._updater.step(self._schedule.rate(step)) as gradients:
            return self._shard.step(step, self._floor.applied(step, self._batches[step]), gradients)

    def validation_size(self) -> int:
        return self._validation.size

    def validate(self, batches: range) -> list[float]:
        """Return this data shard's summed loss on each of the given validation batches."""
        parts = (range(number * VALIDATION_BATCH, (number + 1) * VALIDATION_BATCH) for number in batches)
        with denormals_flushed():
            return torch.stack([self._shard.loss(self._validation.take(part)) for part in parts]).tolist()

    def traffic(self) -> tuple[int | None, float | None]:
        """Return the bytes put into collectives so far, and the seconds spent in them."""
        axes = self._mesh.vocab.traffic, self._mesh.data.traffic
        on_host = self._config.device == "cpu"  # A GPU only queues collectives, so their time is unknown.
        return sum(each.bytes for each in axes), sum(each.seconds for each in axes) if on_host else None

    def waited_seconds(self) -> float:
        """Return how long the current collective has taken so far, or 0. Any thread may call this."""
        return max(self._mesh.vocab.waited_seconds(), self._mesh.data.waited_seconds())

    def start_saving(self, folder: Folder, prefix: str, resumable: bool, buffer_bytes: int) -> None:
        folder.mark_reachable()
        parts = state.parts(self._shard, self._mesh, folder, prefix, resumable)
        self._writer.start((folder / prefix).location, parts, buffer_bytes)

    def saved(self, folder: Folder, prefix: str, wait: bool) -> list[Piece] | None:
        return self._writer.pieces((folder / prefix).location, wait)

    def load(self, stored: StoredNetwork, resume: bool) -> None:
        stored.folder.mark_reachable()
        state.load(self._shard, stored, resume)

    def set_features(self, words: np.ndarray, values: np.ndarray) -> None:
        own = self._shard.features.sources[0]
        assert isinstance(own, RowSource)
        own.assign(words, torch.tensor(values))

    @cached_property
    def _validation(self) -> Examples:
        size = validation_tokens(self._config, self._data.vocab_size)
        return self._data.split("valid", self._config.model.order).sample(size)


def set_up_torch(layout: Layout) -> None:
    torch.set_num_threads(layout.threads)
    if layout.device == "cuda":
        # Atomic additions would round differently from run to run, and between copies of the encoder.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
