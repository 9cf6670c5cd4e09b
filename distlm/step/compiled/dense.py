"""Dense weights get a gradient on every row at every step, and each data shard holds a copy of them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from distlm.kernels.elementwise import copy
from distlm.kernels.products import multiply
from distlm.kernels.scratch import Scratch, blocks, cut, padded, zeros
from distlm.kernels.tape import Tape
from distlm.model.parameter import Parameter
from distlm.parallel.mesh import Axis, Wait
from distlm.step.buckets import BUCKET_BYTES
from distlm.step.compiled.plan import Scatter
from distlm.step.compiled.updates import Updates, as_matrix

_BLOCK_WEIGHTS = 2**13
_TASKS_A_THREAD = 12


class PartialSums:
    """Each task of examples sums a matrix's gradient in its own copy, so that threads never share one."""

    def __init__(self, tasks: int, rows: int, columns: int) -> None:
        self.stacked, self.tasks, self._rows = padded(tasks * rows, columns), tasks, rows
        self._started: set[int] = set()

    def add_product(self, task: int, left: np.ndarray, right: np.ndarray) -> None:
        out = self.stacked[task * self._rows :][: len(left)]
        multiply(out, left, right, out if task in self._started else None)
        self._started.add(task)


class DenseTable:
    """A dense table's gradient is made a block at a time: `start` begins it, and scatters add to it."""

    def __init__(self, parameter: Parameter) -> None:
        self.parameter, self.shape = parameter, as_matrix(parameter.value).shape
        self.blocks = blocks(self.shape[0], max(_BLOCK_WEIGHTS // self.shape[1], 1))
        self.start: Callable[[np.ndarray, slice, Scratch], None] = lambda gradient, *_: copy(gradient, 0.0)
        self._scatters: list[Scatter] = []

    def new_scatter(self, source: np.ndarray, weights: np.ndarray | None = None) -> Scatter:
        self._scatters.append(Scatter(self.shape[0], source, weights))
        return self._scatters[-1]

    def new_partial_sums(self, tasks: int) -> PartialSums:
        sums = PartialSums(tasks, *self.shape)
        self.new_scatter(sums.stacked).fix(np.tile(np.arange(self.shape[0]), tasks))
        return sums

    def write_gradient(self, gradient: np.ndarray, block: slice, scratch: Scratch) -> None:
        self.start(gradient, block, scratch)
        for scatter in self._scatters:
            scatter.add_to(gradient, block)


class DenseUpdate:
    """This sums the tables' gradients over the data axis, and updates them.

    A lone data shard updates each block at once, while it is in the cache. Otherwise the gradients go to one
    buffer, which is sent in buckets while the later ones are still being computed.
    """

    def __init__(self, tables: Sequence[DenseTable], updates: Updates, axis: Axis, threads: int) -> None:
        self._tables = [table for table in tables if not table.parameter.frozen]
        self._updates, self._axis, self._threads = updates, axis, threads
        self._summed: dict[DenseTable, np.ndarray] = {}
        self._waits: list[Wait] = []

    def record_sums(self, tape: Tape) -> None:
        """Record the gradients that must travel, and start their sums without waiting for them."""
        if self._axis.size == 1:
            return
        buffer = zeros(1, sum(rows * width for rows, width in (table.shape for table in self._tables)))[0]
        start = sent = 0
        for table in self._tables:
            rows, width = table.shape
            gradient = self._summed[table] = buffer[start : start + rows * width].reshape(rows, width)
            for bucket in cut(len(table.blocks), gradient.nbytes // (BUCKET_BYTES * self._threads)):
                for part, scratch in self._tasks(table.blocks[bucket]):
                    with tape.task():
                        for block in part:
                            table.write_gradient(gradient[block], block, scratch.rewind())
                filled = start + table.blocks[bucket][-1].stop * width
                if filled == len(buffer) or 4 * (filled - sent) >= BUCKET_BYTES:
                    tape.call(partial(self._start_sum, buffer[sent:filled]))
                    sent = filled
            start += rows * width

    def record_updates(self, tape: Tape) -> None:
        if self._summed:
            tape.call(self._finish_sums)
        for table in self._tables:
            for part, scratch in self._tasks(table.blocks):
                with tape.task():
                    for block in part:
                        if table in self._summed:
                            gradient = self._summed[table][block]
                        else:
                            gradient = scratch.rewind().take(block.stop - block.start, table.shape[1])
                            table.write_gradient(gradient, block, scratch)
                        self._updates.update(table.parameter, block, gradient)

    def _tasks(self, table_blocks: list[slice]) -> list[tuple[list[slice], Scratch]]:
        most = _TASKS_A_THREAD * self._threads if self._threads > 1 else 1
        return [(table_blocks[part], Scratch()) for part in cut(len(table_blocks), most)]

    def _start_sum(self, gradients: np.ndarray) -> None:
        self._waits.append(self._axis.start_sum(torch.from_numpy(gradients)))

    def _finish_sums(self) -> None:
        while self._waits:
            self._waits.pop(0)()
