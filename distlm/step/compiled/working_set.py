"""A working set is a compact matrix of the distinct rows that a step uses.

Layers read it by slot, which is a row's place in it. Their gradients are then summed by slot too.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distlm.kernels.elementwise import copy
from distlm.kernels.indices import number_distinct
from distlm.kernels.scratch import zeros
from distlm.kernels.tape import Tape
from distlm.step.compiled.plan import Plan, Scatter, integers

CHUNK_ROWS = 128
"""A task takes at most this many rows."""


def chunks(tape: Tape, capacity: int, count: np.ndarray) -> Iterator[slice]:
    """Record the body of a `for` loop as one task for each chunk of the first `count[0]` rows.

    The first rows are mostly frequent words, with many gradients to sum, so their chunks are small.
    """
    start = 0
    while start < capacity:
        chunk = slice(start, min(start + min(max(start, 8), CHUNK_ROWS), capacity))
        with tape.task(start, count):
            yield chunk
        start = chunk.stop


class Use(NamedTuple):
    """A use is one layer's list of rows. Each entry gets a slot, or -1 if its row is negative or missing."""

    slots: np.ndarray
    gradients: tuple[np.ndarray, np.ndarray | None, np.ndarray | None]
    """These give the entries' gradients, as the source, weights and rows of a `Scatter`."""
    copies: int


class WorkingSet:
    def __init__(self, total: int, width: int) -> None:
        self._total, self._width = total, width
        self.uses: list[Use] = []
        self.planned_slots: list[np.ndarray] = []
        """For each use, this holds the slots in the step that was planned last."""
        self._wanted: dict[int, tuple[np.ndarray, np.ndarray | None]] = {}
        self._seen, self.count = integers(total), integers(1)

    def new_use(
        self,
        source: np.ndarray,
        weights: np.ndarray | None = None,
        rows: np.ndarray | None = None,
        copies: int = 1,
    ) -> Use:
        """Declare a use, before `values` is read. The arguments give its entries' gradients, as in `Scatter`.

        `source` may hold several `copies` of the entries one after another, whose gradients are all added.
        """
        entries = len(source if rows is None else rows) // copies
        self.uses.append(Use(integers(entries), (source, weights, rows), copies))
        return self.uses[-1]

    @cached_property
    def values(self) -> np.ndarray:
        return zeros(min(self._total, sum(len(use.slots) for use in self.uses)), self._width)

    def want(self, use: Use, rows: np.ndarray, wave_edges: np.ndarray | None = None) -> None:
        """Give a use's rows for the step that is being planned, and which of its entries each wave has.

        Without `wave_edges`, every wave uses every entry.
        """
        self._wanted[id(use)] = rows, wave_edges

    def plan(self, plan: Plan) -> np.ndarray:
        """Give slots to the wanted rows in order of appearance, and return the distinct rows."""
        wanted = [self._wanted[id(use)][0] for use in self.uses]
        rows, count = np.concatenate(wanted), integers(1)
        slots, distinct = np.empty_like(rows), np.empty_like(rows)
        number_distinct(slots, distinct, count, rows, self._seen)
        plan.put(self.count, count)
        self.planned_slots, start = [], 0
        for use, own in zip(self.uses, wanted, strict=True):
            self.planned_slots.append(slots[start : (start := start + len(own))])
            plan.put(use.slots, self.planned_slots[-1])
        return distinct[: count[0]]

    def used_by(self, wave: int, count: int) -> np.ndarray:
        """Return whether a wave uses each of the `count` slots of the step that was planned last."""
        is_used = np.zeros(count + 1, bool)  # The last place takes the slot -1.
        for use, slots in zip(self.uses, self.planned_slots, strict=True):
            edges = self._wanted[id(use)][1]
            is_used[slots if edges is None else slots[edges[:-1][wave] : edges[1:][wave]]] = True
        return is_used[:-1]


class RowSums:
    """This sums the gradients on the rows of a working set, over all its uses, into the rows of `out`."""

    def __init__(self, working_set: WorkingSet, out: np.ndarray) -> None:
        self._working_set, self._out, self._count = working_set, out, integers(1)
        self._scatters = [Scatter(len(out), *use.gradients) for use in working_set.uses]

    def plan(self, plan: Plan, count: int, only: np.ndarray | None = None) -> None:
        """Plan for all `count` slots in order, or for `only` some of them in that order."""
        planned = self._working_set.planned_slots
        if only is not None:
            places = places_of(only, count + 1)  # The last place takes the slot -1.
            planned, count = [places[slots] for slots in planned], len(only)
        plan.put(self._count, np.array([count]))
        for use, scatter, keys in zip(self._working_set.uses, self._scatters, planned, strict=True):
            all_keys = np.tile(keys, use.copies) if use.copies > 1 else keys
            scatter.plan(plan, all_keys, min(count + CHUNK_ROWS, len(self._out)))

    def record(self, tape: Tape, then: Callable[[slice, np.ndarray], None] | None = None) -> None:
        """Record a task for each chunk of rows, which `then` may carry on while the sums are in the cache."""
        for chunk in chunks(tape, len(self._out), self._count):
            copy(self._out[chunk], 0.0)
            for scatter in self._scatters:
                scatter.add_to(self._out[chunk], chunk)
            if then:
                then(chunk, self._out[chunk])


class Positions:
    """This is a list of row numbers whose length changes from step to step."""

    def __init__(self, capacity: int) -> None:
        self.rows, self._count = integers(capacity), integers(1)

    def plan(self, plan: Plan, rows: np.ndarray) -> None:
        plan.put(self.rows, rows, -1, CHUNK_ROWS)
        plan.put(self._count, np.array([len(rows)]))

    def record(self, tape: Tape, out: np.ndarray, read: Callable[[np.ndarray, np.ndarray], None]) -> None:
        """Record tasks that fill `out` with a row for each number."""
        for chunk in chunks(tape, len(self.rows), self._count):
            read(out[chunk], self.rows[chunk])


def places_of(slots: np.ndarray, count: int) -> np.ndarray:
    """Return the place of each of `count` slots in a list of some of them, or -1."""
    places = np.full(count, -1)
    places[slots] = np.arange(len(slots))
    return places


def padded_with_missing(rows: np.ndarray, size: int) -> np.ndarray:
    """Extend a list of rows to a fixed size with -1, which stands for no row."""
    return rows if len(rows) == size else np.concatenate([rows, np.full(size - len(rows), -1)])
