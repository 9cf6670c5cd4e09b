"""A worker carries out the loop's calls. Every worker gets the same calls in the same order."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from distlm.config.schema import TrainConfig
from distlm.data.batches import Batches
from distlm.data.dataset import Dataset
from distlm.data.examples import Examples, reach_of
from distlm.errors import DistlmError
from distlm.model.compiled import forward_threads
from distlm.model.devices import denormals_flushed
from distlm.model.features import RowSource
from distlm.model.softmax import OUTPUT_LAYERS
from distlm.model.stored import StoredNetwork
from distlm.parallel.mesh import Mesh, WorkerContext
from distlm.runtime.local_group import set_up_torch
from distlm.step.back_end import Plan
from distlm.step.compiled import can_compile
from distlm.step.on_torch import has_fixed_shapes
from distlm.step.schedule import Schedule
from distlm.step.shard import Shard
from distlm.step.step import Step, step_for
from distlm.store.folder import Folder
from distlm.store.tensors import Piece
from distlm.training import state
from distlm.training.noising import CountFloor, WordDropout
from distlm.training.state import Writer

Result = TypeVar("Result")

_VALIDATION_BATCH = 512  # Each data shard takes this many examples at a time.
_MOST_PLANNERS = 16


class StepResults(NamedTuple):
    """One worker reports these for consecutive steps."""

    losses: list[float]
    """Each is summed over the worker's examples. Only the first of a vocabulary group reports them."""
    seconds: list[float]
    waited: float | None = None
    """So many of all those seconds were spent in collectives, if that is known."""


class Trainer(Protocol):
    """A benchmark needs only this much of a worker, so a baseline provides no more."""

    def train(self, steps: range) -> StepResults: ...

    def traffic(self) -> tuple[int | None, float | None]: ...


class Worker:
    def __init__(self, context: WorkerContext, config: TrainConfig, data: Dataset) -> None:
        set_up_torch(context.layout)
        data.mark_reachable()
        layout = OUTPUT_LAYERS[config.softmax.name].training_layout(context.layout)
        self._config, self._data, self._threads = config, data, layout.threads
        self._mesh = Mesh.connect(replace(context, layout=layout))
        split = self._data.split("train", reach_of(config.model))
        train = config.train
        self._batches = Batches(
            split,
            train.batch_size,
            config.seed,
            span=train.span,
            joined=train.join_records,
            streams=train.streams,
        )
        self._schedule = Schedule(config, split.tokens)
        counts = data.counts()
        self._floor = CountFloor(counts, config.train.count_floor, config.seed)
        rate = config.train.word_dropout
        self._word_dropout = WordDropout(counts, rate, config.seed) if rate else None
        self._shard = Shard(config, counts, self._mesh, words=lambda: data.vocabulary().words)
        self._is_compiled = can_compile(self._shard)
        if self._is_compiled:
            torch.set_num_threads(1)  # torch's idle threads spin, and would take the cores from the kernels.
        # One thread plans a step in less time than any cores take for it, but not than a GPU does.
        is_fast = has_fixed_shapes(self._shard) and not self._is_compiled
        self._planners = min(self._threads, _MOST_PLANNERS) if is_fast else 1
        self._writer, self._planner = Writer(), ThreadPoolExecutor(self._planners, "planner")
        self._plans: dict[int, Future[Plan]] = {}
        self._loaded_until: float = math.inf
        self._read_fault: Exception | None = None
        self._is_running = False
        self._validation: Examples | None = None
        self._samples: dict[tuple[int, int | None], Examples] = {}
        self._validation_batch = _VALIDATION_BATCH * layout.data

    @cached_property
    def _step(self) -> Step:
        return step_for(self._shard, self._threads)

    def load_batches(self, step: int, seconds: float) -> int:
        """Wait up to `seconds` for a step's text. Return the last step that needs no more reading.

        That step is the same on every worker that has the text, and none plans beyond it. A read therefore
        never fails while others wait in a collective.
        """
        batch = self._schedule.batch_number(step)
        self._loaded_until = step - 1 + self._batches.load(batch, self._shard.share, seconds)
        return self._loaded_until

    def try_reading(self, read: Callable[["Worker"], Result]) -> Result | None:
        """Return what `read` gives, or None if it fails. The error is kept for `raise_read_fault`."""
        try:
            return read(self)
        except (OSError, DistlmError) as error:
            self._read_fault = error
            return None

    def raise_read_fault(self) -> None:
        if self._read_fault:
            raise self._read_fault

    def train(self, steps: range) -> StepResults:
        """Take the steps. Meanwhile each planner works on a later one, beyond the next if rows are late."""
        losses, seconds, run, before = [], [], self._step.run, self.traffic()[1]
        ahead, last = int(self._config.train.late_rows), min(self._schedule.total_steps, self._loaded_until)
        for step in steps:
            start = time.perf_counter()
            self._plans = {at: plan for at, plan in self._plans.items() if at >= step}
            for at in range(step, int(max(min(step + ahead + self._planners, last), step)) + 1):
                if at not in self._plans:
                    self._plans[at] = self._planner.submit(self._plan, at, list(self._plans.values()))
            plan = self._plans[step].result()
            following = self._plans[step + 1].result() if ahead and step + 1 in self._plans else None
            self._is_running = True
            losses.append(run(plan, self._schedule.rate(step), following))
            self._is_running = False
            seconds.append(time.perf_counter() - start)
        waited = None if before is None else (self.traffic()[1] or 0.0) - before
        return StepResults(self._reported(torch.stack(losses).tolist()), seconds, waited)

    def start_over(self, schedule: Schedule) -> None:
        """Follow another schedule from its first step, and forget the gradients so far."""
        wait(self._plans.values())
        self._schedule, self._plans, self._loaded_until = schedule, {}, math.inf
        self._step.restore({})
        for parameter in self._shard.parameters:
            for moment in parameter.moments.values():
                moment.zero_()

    def begin_epoch(self) -> None:
        self._step.begin_epoch()

    def _plan(self, step: int, earlier: Sequence[Future[Plan]] = ()) -> Plan:
        examples = self._batches.take(self._schedule.batch_number(step), self._shard.share)
        examples = self._floor.applied(step, examples, self._shard.share.start)
        if self._word_dropout:
            examples = self._word_dropout.applied(step, examples)
        return self._step.plan(step, examples, lambda: wait(earlier))

    def _reported(self, losses: list[float]) -> list[float]:
        return losses if self._mesh.vocab.rank == 0 else [0.0] * len(losses)

    def prepare_validation(self, tokens: int, source: int | None = None) -> tuple[int, range]:
        """Choose up to so many validation examples, of one data set or of all. Each sample is read once.

        Return their number, and those of their batches.
        """
        if (tokens, source) not in self._samples:
            data = self._data if source is None else Dataset(self._data.folders[source])
            self._samples[tokens, source] = data.split("valid", reach_of(self._config.model)).sample(tokens)
        self._validation = self._samples[tokens, source]
        return self._validation.size, range(-(-self._validation.size // self._validation_batch))

    def validate(self, batches: range) -> list[float]:
        """Return the summed loss of this worker's examples in each of the given validation batches."""
        wait(self._plans.values())  # Planning exchanges row numbers too, so let it finish first.
        assert self._validation is not None
        size, previous = self._validation_batch, forward_threads.set(self._threads)
        try:
            with denormals_flushed():
                parts = (self._validation.take(range(at * size, (at + 1) * size)) for at in batches)
                return self._reported(self._shard.losses(parts))
        finally:
            forward_threads.reset(previous)

    def traffic(self) -> tuple[int | None, float | None]:
        """Return the bytes put into collectives so far, and the seconds that the step spent in them."""
        vocab, data = self._mesh.vocab.traffic, self._mesh.data.traffic
        sent = vocab.bytes + data.bytes + self._mesh.data.for_indices.traffic.bytes
        on_host = self._config.device == "cpu"  # A GPU only queues collectives, so their time is unknown.
        return sent, vocab.seconds + data.seconds if on_host else None

    def waited_seconds(self) -> float:
        """Return how long the worker has been held up by a collective, or 0. Any thread may call this."""
        axes = [self._mesh.vocab, self._mesh.data]
        if not self._is_running:
            axes.append(self._mesh.data.for_indices)
        return max(axis.waited_seconds() for axis in axes)

    def saved_bytes(self) -> int:
        """Return about how much this worker writes for a checkpoint and the best weights together."""
        return sum(each.value.nbytes * (2 + len(each.moments)) for each in self._shard.parameters)

    def copy_digests(self) -> dict[tuple[str, range], int]:
        return state.copy_digests(self._shard)

    def start_saving(self, folder: Folder, prefix: str, resumable: bool, buffer_bytes: int) -> None:
        folder.mark_reachable()
        parts = state.parts(self._shard, folder, prefix, resumable, self._step.pending() if resumable else {})
        self._writer.start((folder / prefix).location, parts, buffer_bytes)

    def saved(self, folder: Folder, prefix: str, wait: bool) -> list[Piece] | None:
        return self._writer.pieces((folder / prefix).location, wait)

    def load(self, stored: StoredNetwork, resume: bool) -> None:
        stored.folder.mark_reachable()
        state.load(self._shard, stored, resume)
        self._step.restore(state.load_pending(self._shard, stored) if resume else {})

    def set_features(self, words: np.ndarray, values: np.ndarray) -> None:
        own = self._shard.features.sources[0]
        assert isinstance(own, RowSource)
        own.assign(words, torch.tensor(values))
