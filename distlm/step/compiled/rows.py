"""A step reads each distinct row of a table once, and updates it once with the sum of its gradients."""

import numpy as np
import torch

from distlm.kernels.tape import Tape
from distlm.model.parameter import Parameter
from distlm.parallel.ownership import positions_in
from distlm.step.compiled.dense import DenseTable
from distlm.step.compiled.plan import Plan
from distlm.step.compiled.updates import Updates
from distlm.step.compiled.working_set import Positions, RowSums, WorkingSet


class LocalRows:
    """These are rows of this worker's own part of a table, for a working set whose uses are all declared."""

    def __init__(
        self, table: Parameter, used: WorkingSet, updates: Updates, dense: DenseTable | None = None
    ) -> None:
        """A table that is updated as a whole gets these rows' gradients through `dense`."""
        self._table, self._used, self._updates = table, used, updates
        self._positions, self._sums = Positions(len(used.values)), RowSums(used, used.values)
        self._scatter = dense.new_scatter(used.values) if dense else None

    def plan(self, plan: Plan, are_global: bool = True) -> None:
        """Plan for the wanted rows, which are numbered in the whole table or else in this worker's part."""
        rows = self._used.plan(plan)
        positions = positions_in(self._table.rows, rows) if are_global else rows
        self._positions.plan(plan, positions)
        self._sums.plan(plan, len(positions))
        if self._scatter:
            self._scatter.plan(plan, positions)

    def record_read(self, tape: Tape) -> None:
        self._positions.record(
            tape, self._used.values, lambda out, at: self._updates.read(out, self._table, at)
        )

    def record_dense_gradients(self, tape: Tape) -> None:
        if self._scatter:
            self._sums.record(tape)

    def record_update(self, tape: Tape) -> None:
        def update(chunk: slice, gradient: np.ndarray) -> None:
            self._updates.update(self._table, self._positions.rows[chunk], gradient)

        if self._table.marker is not None:
            self._sums.record(tape, update)


def sum_over_shards(table: Parameter, used: WorkingSet) -> None:
    """Complete a working set of which each vocabulary shard has filled its own rows."""
    table.ownership.shards.sum(torch.from_numpy(used.values[: used.count[0]]))
