"""Hogwild is the paper's data-parallel scheme: workers take whole steps on shared weights, without locks.

A worker that is free takes the next step's batch. Its update may overwrite another's, and which worker
takes which step is a matter of timing, so a run does not repeat. The weights are still between stretches of
steps, which is when the loop validates and saves.
"""

from dataclasses import replace

import torch

from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.parallel.mesh import WorkerContext
from distlm.parallel.shared_tensors import SharedTensors, check_shared_memory
from distlm.step.schedule import Schedule
from distlm.store.folder import Folder
from distlm.training.worker import StepResults, Worker


class HogwildWorker(Worker):
    def __init__(self, context: WorkerContext, config: TrainConfig, data: Dataset) -> None:
        check_shared_memory()
        super().__init__(WorkerContext(replace(context.layout, data=1)), config, data)
        self._rank, self._workers = context.rank, context.layout.workers
        tensors: list[torch.Tensor] = [*self._shard.encoder.parameters()]
        for parameter in self._shard.parameters:
            tensors += [parameter.value, *parameter.moments.values()]
            tensors += [] if parameter.marker is None else [parameter.marker]
        # Each encoder weight is listed twice, as the module's tensor and the parameter's, with one storage.
        distinct = {each.data_ptr(): each.detach() for each in tensors}
        self._shared = SharedTensors(context, list(distinct.values()))
        shared = dict(zip(distinct, self._shared.tensors, strict=True))
        for each in tensors:
            each.data = shared[each.data_ptr()]

    def train(self, steps: range) -> StepResults:
        """Take steps until none is left. Report a loss of 0 for other workers' steps, and equal times."""
        losses, done = torch.zeros(len(steps), dtype=torch.float64), steps.start
        while step := self._shared.claim(steps):
            self._skip(range(done, step))
            losses[step - steps.start] = self._step.run(self._plan(step), self._schedule.rate(step))
            done = step + 1
        self._skip(range(done, steps.stop))
        return StepResults(losses.tolist(), [1.0] * len(steps))

    def start_over(self, schedule: Schedule) -> None:
        super().start_over(schedule)
        self._shared.forget_claims()

    def _skip(self, steps: range) -> None:
        for step in steps:
            self._shard.defer_decay(self._schedule.rate(step))

    def validate(self, batches: range) -> list[float]:
        return super().validate(batches[self._rank :: self._workers])

    def start_saving(self, folder: Folder, prefix: str, resumable: bool, buffer_bytes: int) -> None:
        if self._rank == 0:
            super().start_saving(folder, prefix, resumable, buffer_bytes)
        else:
            self._writer.start((folder / prefix).location, (), buffer_bytes)


def worker_for(context: WorkerContext, config: TrainConfig, data: Dataset) -> Worker:
    shares = config.parallel.scheme == "hogwild" and context.layout.workers > 1
    return (HogwildWorker if shares else Worker)(context, config, data)
