"""A working set is a compact matrix of the distinct rows that a step uses.

Layers read it by slot, which is a row's place in it. Once they have, the same matrix takes the rows'
gradients.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distlm.kernels.elementwise import copy
from distlm.kernels.indices import number_distinct
from distlm.kernels.scratch import zeros
from distlm.kernels.tape import Tape
from distlm.training.compiled.plan import Plan, Scatter, integers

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
    scatter: Scatter
    copies: int


class WorkingSet:
    def __init__(self, total: int, width: int) -> None:
        self._total, self._width = total, width
        self._uses: list[Use] = []
        self._wanted: dict[int, np.ndarray] = {}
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
        self._uses.append(Use(integers(entries), Scatter(self._total, source, weights, rows), copies))
        return self._uses[-1]

    @cached_property
    def values(self) -> np.ndarray:
        return zeros(min(self._total, sum(len(use.slots) for use in self._uses)), self._width)

    def want(self, use: Use, rows: np.ndarray) -> None:
        """Give a use's rows for the step that is being planned."""
        self._wanted[id(use)] = rows

    def plan(self, plan: Plan) -> np.ndarray:
        """Give slots to the wanted rows in order of appearance, and return the distinct rows."""
        wanted = [self._wanted.pop(id(use)) for use in self._uses]
        rows, count = np.concatenate(wanted), integers(1)
        slots, distinct = np.empty_like(rows), np.empty_like(rows)
        number_distinct(slots, distinct, count, rows, self._seen)
        plan.put(self.count, count)
        start, bound = 0, min(int(count[0]) + CHUNK_ROWS, len(self.values))
        for use, own in zip(self._uses, wanted, strict=True):
            keys, start = slots[start : start + len(own)], start + len(own)
            plan.put(use.slots, keys)
            use.scatter.plan(plan, np.tile(keys, use.copies) if use.copies > 1 else keys, bound)
        return distinct[: count[0]]

    def chunks(self, tape: Tape) -> Iterator[slice]:
        return chunks(tape, len(self.values), self.count)

    def sum_gradients(self, chunk: slice) -> np.ndarray:
        """Overwrite a chunk of `values` with its gradient, and return that."""
        gradient = self.values[chunk]
        copy(gradient, 0.0)
        for use in self._uses:
            use.scatter.add_to(gradient, chunk)
        return gradient


def padded_with_missing(rows: np.ndarray, size: int) -> np.ndarray:
    """Extend a list of rows to a fixed size with -1, which stands for no row."""
    return rows if len(rows) == size else np.concatenate([rows, np.full(size - len(rows), -1)])
