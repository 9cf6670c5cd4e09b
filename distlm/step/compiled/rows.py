"""These are the row operations as kernel calls.

Every array has room for the longest list that a step can have. A task takes a chunk of the list, and is
skipped when the list ends before it.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distlm.kernels.elementwise import copy
from distlm.kernels.products import multiply
from distlm.kernels.rows import add_rows, invert
from distlm.kernels.scratch import Scratch, blocks, cut, padded, zeros
from distlm.kernels.tape import Tape
from distlm.kernels.update import descend, gather_rows, read_rows
from distlm.model.parameter import Parameter
from distlm.step.back_end import DenseTable, Plan, PlanRows, RowOps, WorkingSet, as_matrix, places_of
from distlm.step.rules import Group
from distlm.step.shard import Shard

CHUNK_ROWS = 128
"""A task takes at most this many rows."""

_BLOCK_WEIGHTS, _TASKS_A_THREAD = 2**13, 12


def integers(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.int64)


def put(
    plan: Plan, buffer: np.ndarray, values: np.ndarray, fill: float | None = None, most: int = 2**62
) -> None:
    """Plan to write `values` at the start of a buffer, and `fill` in up to `most` places after them."""
    plan.inputs.append((buffer[: len(values)], values))
    if fill is not None and len(values) < len(buffer):
        plan.inputs.append((buffer[len(values) : len(values) + most], fill))


class Chunks:
    """These are the chunks of a list whose length changes from step to step."""

    def __init__(self, tape: Tape, capacity: int) -> None:
        self._tape, self._capacity, self._length = tape, capacity, integers(1)

    def plan(self, plan: Plan, length: int) -> None:
        put(plan, self._length, np.array([length]))

    def tasks(self) -> Iterator[slice]:
        """Record the body of a `for` loop as one task for each chunk.

        The first rows are mostly frequent words, with many gradients to sum, so their chunks are small.
        """
        start = 0
        while start < self._capacity:
            chunk = slice(start, min(start + min(max(start, 8), CHUNK_ROWS), self._capacity))
            with self._tape.task(start, self._length):
                yield chunk
            start = chunk.stop


class Scatter:
    """A scatter adds weights[entry] * source[rows[entry]] to the row of a gradient that is the entry's key.

    The plan sorts the entries by key. So any thread can take any block of the gradient, and the sums come
    out the same. Without `rows`, an entry reads the row of its own number.
    """

    def __init__(
        self, keys: int, source: np.ndarray, weights: np.ndarray | None = None, rows: np.ndarray | None = None
    ) -> None:
        self._source, self._weights, self._rows = source, weights, rows
        self._starts, self._order = integers(keys + 1), integers(len(source if rows is None else rows))

    def plan(self, plan: Plan, keys: np.ndarray, bound: int | None = None) -> None:
        """Plan for these keys. With a `bound`, the gradient is summed for the rows below it only."""
        starts = np.empty_like(self._starts[: None if bound is None else bound + 1])
        order = np.empty_like(keys)
        invert(starts, order, keys)
        put(plan, self._starts, starts)
        put(plan, self._order, order[: starts[-1]])

    def fix(self, keys: np.ndarray) -> None:
        """Use the same keys at every step."""
        invert(self._starts, self._order, keys)

    def add_to(self, gradient: np.ndarray, block: slice) -> None:
        """Add to `gradient`, which holds the rows of `block`."""
        out, starts = gradient[:, : self._source.shape[1]], self._starts[block.start : block.stop + 1]
        add_rows(out, self._source, self._rows, starts, self._weights, self._order)


class CompiledUse:
    """`gradients` are the source, weights and rows of a `Scatter`, which give the entries' gradients."""

    def __init__(self, used: WorkingSet, entries: int, *gradients: Any) -> None:
        self._used, self.gradients = used, gradients
        self.slots, self.planned = integers(entries), integers(0)

    def plan(self, plan: Plan, rows: np.ndarray, wave_edges: np.ndarray | None = None) -> None:
        self.planned = self._used.slots_of(rows, wave_edges)
        put(plan, self.slots, self.planned)


class CompiledSet(WorkingSet):
    def __init__(self, total: int, width: int) -> None:
        super().__init__(total, width)
        self.uses: list[CompiledUse] = []

    def new_use(
        self, gradients: np.ndarray, weights: np.ndarray | None = None, rows: np.ndarray | None = None
    ) -> CompiledUse:
        """Declare a use, before `values` is read. Its entries' gradients are given as to a `Scatter`."""
        entries = len(gradients if rows is None else rows)
        self.uses.append(CompiledUse(self, entries, gradients, weights, rows))
        return self.uses[-1]

    @property
    def capacity(self) -> int:
        return min(self.total, sum(len(use.slots) for use in self.uses))

    @cached_property
    def values(self) -> np.ndarray:
        return zeros(self.capacity, self.width)


class PartialSums:
    """Each task of examples sums a matrix's gradient in its own copy, so that threads never share one."""

    def __init__(self, tasks: int, rows: int, columns: int) -> None:
        self.stacked, self._rows = padded(tasks * rows, columns), rows
        self._started: set[int] = set()

    def add_product(self, task: int, left: np.ndarray, right: np.ndarray) -> None:
        out = self.stacked[task * self._rows :][: len(left)]
        multiply(out, left, right, out if task in self._started else None)
        self._started.add(task)


class CompiledDense(DenseTable):
    """The gradient is made a block at a time: `start` begins it, and scatters add to it."""

    def __init__(self, parameter: Parameter, ops: "CompiledOps") -> None:
        super().__init__(parameter, ops.shard.group_of(parameter))
        self.blocks = blocks(self.shape[0], max(_BLOCK_WEIGHTS // self.shape[1], 1))
        self.start: Callable[[np.ndarray, slice, Scratch], None] = lambda gradient, *_: copy(gradient, 0.0)
        self._ops, self._scatters = ops, list[Scatter]()

    def new_scatter(self, source: np.ndarray, weights: np.ndarray | None = None) -> Scatter:
        self._scatters.append(Scatter(self.shape[0], source, weights))
        return self._scatters[-1]

    def new_partial_sums(self, tasks: int) -> PartialSums:
        sums = PartialSums(tasks, *self.shape)
        self.new_scatter(sums.stacked).fix(np.tile(np.arange(self.shape[0]), tasks))
        return sums

    def add_rows(self, used: WorkingSet) -> PlanRows:
        assert isinstance(used, CompiledSet)
        plan_sums, scatter = self._ops.sum_all(used), self.new_scatter(used.values)

        def planner(plan: Plan, positions: np.ndarray) -> None:
            plan_sums(plan)
            scatter.plan(plan, positions)

        return planner

    def record_gradient(self, gradient: Tensor, blocks: list[slice]) -> None:
        for block, scratch in self._tasks(blocks):
            self._write(gradient.numpy()[block], block, scratch)

    def record_update(self, gradient: Tensor | None) -> None:
        for block, scratch in self._tasks(self.blocks if self.rule.sees_rows else [slice(0, self.shape[0])]):
            if gradient is None:
                self._write(values := scratch.take(block.stop - block.start, self.shape[1]), block, scratch)
            else:
                values = gradient.numpy()[block]
            self._ops.descend(self.parameter, block, values)

    def _write(self, gradient: np.ndarray, block: slice, scratch: Scratch) -> None:
        self.start(gradient, block, scratch)
        for scatter in self._scatters:
            scatter.add_to(gradient, block)

    def _tasks(self, blocks: list[slice]) -> Iterator[tuple[slice, Scratch]]:
        """Record the body of a `for` loop over the blocks as a few tasks for each thread."""
        for part in cut(len(blocks), _TASKS_A_THREAD * self._ops.threads if self._ops.threads > 1 else 1):
            scratch = Scratch()
            with self._ops.tape.task():
                for block in blocks[part]:
                    yield block, scratch.rewind()


class CompiledOps(RowOps[CompiledSet, CompiledDense]):
    def __init__(self, shard: Shard, threads: int) -> None:
        super().__init__(shard, threads)
        self.factors = {group: np.zeros(2, np.float32) for group in shard.groups}
        self._decay = np.zeros(2)

    def dense(self, parameter: Parameter) -> CompiledDense:
        self.dense_tables[parameter] = CompiledDense(parameter, self)
        return self.dense_tables[parameter]

    def new_set(self, total: int, width: int) -> CompiledSet:
        return CompiledSet(total, width)

    def new_matrix(self, capacity: int, width: int) -> np.ndarray:
        return zeros(capacity, width)

    def tensor(self, matrix: np.ndarray, rows: int) -> Tensor:
        return torch.from_numpy(matrix[:rows])

    def read(self, out: np.ndarray, table: Parameter) -> PlanRows:
        values, markers, anchor = (
            None if tensor is None else tensor.numpy() for tensor in (table.value, table.marker, table.anchor)
        )
        decay = _decayed_columns(table), self._decay[:1], markers, anchor
        return self._fill(out, lambda part, rows: read_rows(part, values, rows, *decay))

    def gather(self, out: np.ndarray, source: np.ndarray, add: bool) -> PlanRows:
        return self._fill(out, lambda part, rows: (add_rows if add else gather_rows)(part, source, rows))

    def _fill(self, out: np.ndarray, call: Callable[[np.ndarray, np.ndarray], None]) -> PlanRows:
        chunks, rows = Chunks(self.tape, len(out)), integers(len(out))
        for chunk in chunks.tasks():
            call(out[chunk], rows[chunk])

        def planner(plan: Plan, planned: np.ndarray) -> None:
            put(plan, rows, planned, -1, CHUNK_ROWS)
            chunks.plan(plan, len(planned))

        return planner

    def sum(self, out: np.ndarray, used: CompiledSet) -> PlanRows:
        return self._sum(out, used, lambda chunk: None)

    def sum_all(self, used: CompiledSet) -> Callable[[Plan], None]:
        """Replace a working set's values with the sums of their gradients."""
        return self._sum(used.values, used, lambda chunk: None)

    def update(self, table: Parameter, used: CompiledSet) -> PlanRows:
        """Each chunk is updated while its sums are in the cache."""
        rows = integers(used.capacity)
        plan_sums = self._sum(
            used.values, used, lambda chunk: self.descend(table, rows[chunk], used.values[chunk])
        )

        def planner(plan: Plan, positions: np.ndarray) -> None:
            put(plan, rows, positions, -1, CHUNK_ROWS)
            plan_sums(plan)

        return planner

    def _sum(self, out: np.ndarray, used: CompiledSet, then: Callable[[slice], None]) -> Callable[..., None]:
        chunks, scatters = (
            Chunks(self.tape, len(out)),
            [Scatter(len(out), *use.gradients) for use in used.uses],
        )
        for chunk in chunks.tasks():
            copy(out[chunk], 0.0)
            for scatter in scatters:
                scatter.add_to(out[chunk], chunk)
            then(chunk)

        def planner(plan: Plan, slots: np.ndarray | None = None) -> None:
            """Without `slots`, plan for all of them in order."""
            count = used.count if slots is None else len(slots)
            places = None if slots is None else np.append(places_of(slots, used.count), -1)
            chunks.plan(plan, count)
            for use, scatter in zip(used.uses, scatters, strict=True):
                keys = use.planned if places is None else places[use.planned]
                scatter.plan(plan, keys, min(count + CHUNK_ROWS, len(out)))

        return planner

    def descend(self, parameter: Parameter, rows: np.ndarray | slice, gradient: np.ndarray) -> None:
        """Update the rows at some positions of a table that has markers, or a block of one that has none."""
        if isinstance(rows, slice):
            block, positions, markers = rows, None, self._decay[:1]
        else:
            assert parameter.marker is not None
            block, positions, markers = slice(None), rows, parameter.marker.numpy()
        value, *moments = (
            as_matrix(each).numpy()[block] for each in (parameter.value, *parameter.moments.values())
        )
        group = self.shard.group_of(parameter)
        rate, correction = self.factors[group][:, None]
        group.rule.direct_by_kernel(gradient, correction, positions, *moments)
        anchor = None if parameter.anchor is None else parameter.anchor.numpy()[block]
        floor, decayed = 0.0 if parameter.nonnegative else -math.inf, _decayed_columns(parameter)
        descend(value, gradient, rate, floor, positions, decayed, self._decay[1:], markers, anchor)

    def run(self, plan: Plan, decay: np.ndarray, factors: dict[Group, np.ndarray]) -> None:
        self._decay[:] = decay
        for group, values in factors.items():
            self.factors[group][:] = values
        for place, values in plan.inputs:
            place[...] = values
        self.tape.run(self.threads)


def _decayed_columns(parameter: Parameter) -> int:
    return len(range(parameter.value.shape[-1])[parameter.decayed])


def padded_with_missing(rows: np.ndarray, size: int) -> np.ndarray:
    """Extend a list of rows to a fixed size with -1, which stands for no row."""
    return rows if len(rows) == size else np.concatenate([rows, np.full(size - len(rows), -1)])
