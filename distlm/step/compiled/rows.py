"""These are the row operations as kernel calls.

Every array has room for the longest list that a step can have. A task takes a chunk of the list, and is
skipped when the list ends before it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from distlm.kernels.elementwise import copy
from distlm.kernels.rows import add_rows, invert
from distlm.kernels.scratch import LINE, Scratch, cut, zeros
from distlm.kernels.tape import Tape
from distlm.kernels.update import descend, gather_rows, read_rows
from distlm.model.parameter import Parameter
from distlm.step.back_end import (
    DenseTable,
    Plan,
    PlanRequests,
    PlanRows,
    Rates,
    RowOps,
    WorkingSet,
    as_matrix,
)
from distlm.step.shard import Shard

CHUNK_ROWS = 128
"""A task takes at most this many rows."""

_TASKS_A_THREAD = 12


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

    def plan(self, plan: Plan, rows: np.ndarray) -> None:
        self.planned = self._used.slots_of(rows)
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


class CompiledDense(DenseTable):
    """The gradient is made a block at a time: `start` begins it, and scatters add to it."""

    def __init__(self, parameter: Parameter, ops: "CompiledOps") -> None:
        super().__init__(parameter, ops.shard.group_of(parameter))
        self.start: Callable[[np.ndarray, slice, Scratch], None] = lambda gradient, *_: copy(gradient, 0.0)
        self._ops, self._scatters = ops, list[Scatter]()

    def new_scatter(self, source: np.ndarray, weights: np.ndarray | None = None) -> Scatter:
        self._scatters.append(Scatter(self.shape[0], source, weights))
        return self._scatters[-1]

    def add_copies(self, stacked: np.ndarray) -> None:
        """Include some partial sums of the whole gradient, which stand one below another."""
        self.new_scatter(stacked).fix(np.arange(len(stacked)) % self.shape[0])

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
        for block, scratch in self._tasks(self.blocks):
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

    def new_message(self, capacity: int) -> np.ndarray:
        return zeros(capacity, 1)

    def tensor(self, matrix: np.ndarray, rows: int) -> Tensor:
        return torch.from_numpy(matrix[:rows])

    def read(self, used: CompiledSet, table: Parameter) -> PlanRows:
        def read(chunk: slice, rows: np.ndarray) -> None:
            _read(used.values[chunk], table, rows, self._decay[:1])

        return self._in_chunks(used.capacity, 1, read)

    def serve(self, message: np.ndarray, table: Parameter, most: int) -> PlanRequests:
        out = _by_offset(message, table.value.shape[1])
        return self._in_chunks(
            most, 2, lambda _, rows, offsets: _read(out, table, rows, self._decay[1:], offsets)
        )

    def unpack(self, used: CompiledSet, message: np.ndarray) -> PlanRows:
        rows = _by_offset(message, used.width)
        return self._in_chunks(
            used.capacity, 1, lambda chunk, offsets: gather_rows(used.values[chunk], rows, offsets)
        )

    def sum_all(self, used: CompiledSet) -> Callable[[Plan], None]:
        """Replace a working set's values with the sums of their gradients."""
        planner = self._sum(used, lambda sums, _: None)
        return lambda plan: planner(plan, used.rows)

    def update(self, table: Parameter, used: CompiledSet) -> PlanRows:
        return self._sum(used, lambda sums, rows: self.descend(table, rows, sums))

    def pack_gradients(self, message: np.ndarray, used: CompiledSet) -> PlanRows:
        out = _by_offset(message, used.width)
        return self._sum(used, lambda sums, offsets: read_rows(out, sums, None, 0, 0.0, None, None, offsets))

    def update_from(self, table: Parameter, message: np.ndarray, most: int) -> PlanRequests:
        owned, places = CompiledSet(*table.value.shape), integers(most)
        use = owned.new_use(_by_offset(message, owned.width), rows=places)
        plan_update = self.update(table, owned)

        def planner(plan: Plan, positions: np.ndarray, offsets: np.ndarray) -> None:
            owned.clear()
            use.plan(plan, positions)
            put(plan, places, offsets)
            plan_update(plan, owned.rows)

        return planner

    def _in_chunks(self, capacity: int, lists: int, call: Callable[..., None]) -> Callable[..., None]:
        """Record `call` on each chunk, and on its part of some lists. The result plans those lists."""
        chunks, buffers = Chunks(self.tape, capacity), integers(lists, capacity)
        for chunk in chunks.tasks():
            call(chunk, *buffers[:, chunk])

        def planner(plan: Plan, *planned: np.ndarray) -> None:
            for buffer, values in zip(buffers, planned, strict=True):
                put(plan, buffer, values, -1, CHUNK_ROWS)
            chunks.plan(plan, len(planned[0]))

        return planner

    def _sum(self, used: CompiledSet, then: Callable[[np.ndarray, np.ndarray], None]) -> PlanRows:
        """Sum each slot's gradients. `then` takes a chunk while it is in the cache, with its planned list."""
        scatters = [Scatter(used.capacity, *use.gradients) for use in used.uses]

        def add_up(chunk: slice, rows: np.ndarray) -> None:
            copy(used.values[chunk], 0.0)
            for scatter in scatters:
                scatter.add_to(used.values[chunk], chunk)
            then(used.values[chunk], rows)

        plan_chunks = self._in_chunks(used.capacity, 1, add_up)

        def planner(plan: Plan, rows: np.ndarray) -> None:
            plan_chunks(plan, rows)
            for use, scatter in zip(used.uses, scatters, strict=True):
                scatter.plan(plan, use.planned, min(used.count + CHUNK_ROWS, used.capacity))

        return planner

    def direct(self, matrices: Sequence[tuple[CompiledDense, Tensor]]) -> None:
        """The matrices go through the rule's phases together."""

        def tasks(rows: int) -> Iterator[slice]:
            for part in cut(rows, 2 * self.threads if self.threads > 1 else 1, LINE):
                with self.tape.task():
                    yield part

        phases = (
            table.rule.direct_in_phases(
                gradient.numpy(), tasks, *map(Tensor.numpy, table.parameter.moments.values())
            )
            for table, gradient in matrices
        )
        for _ in zip(*phases, strict=True):
            self.tape.barrier()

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
        if group.rule.sees_rows:
            group.rule.direct_by_kernel(gradient, correction, positions, *moments)
        anchor = None if parameter.anchor is None else parameter.anchor.numpy()[block]
        floor, decayed = 0.0 if parameter.nonnegative else -math.inf, _decayed_columns(parameter)
        descend(value, gradient, rate, floor, positions, decayed, self._decay[1:], markers, anchor)

    def run(self, tape: Tape, plan: Plan, rates: Rates) -> None:
        self._decay[:] = rates.decay
        for group, values in rates.factors.items():
            self.factors[group][:] = values
        for place, values in plan.inputs:
            place[...] = values
        tape.run(self.threads)


def _read(
    out: np.ndarray, table: Parameter, rows: np.ndarray, decay: np.ndarray, places: np.ndarray | None = None
) -> None:
    markers, anchor = (None if tensor is None else tensor.numpy() for tensor in (table.marker, table.anchor))
    read_rows(out, table.value.numpy(), rows, _decayed_columns(table), decay, markers, anchor, places)


def _by_offset(message: np.ndarray, width: int) -> np.ndarray:
    """View a message as a matrix whose row i begins at the offset i."""
    return sliding_window_view(message[:, 0], width, writeable=True)


def _decayed_columns(parameter: Parameter) -> int:
    return len(range(parameter.value.shape[-1])[parameter.decayed])


def padded_with_missing(rows: np.ndarray, size: int) -> np.ndarray:
    """Extend a list of rows to a fixed size with -1, which stands for no row."""
    return rows if len(rows) == size else np.concatenate([rows, np.full(size - len(rows), -1)])
