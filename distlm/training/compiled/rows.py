"""A step fetches each distinct row of a table once, and returns its gradient to the row's owner."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch

from distlm.kernels.scratch import zeros
from distlm.kernels.tape import Tape
from distlm.kernels.update import gather_rows
from distlm.network.parameter import Parameter
from distlm.parallel.mesh import Wait
from distlm.parallel.ownership import Route, positions_in
from distlm.training.compiled.dense import DenseTable
from distlm.training.compiled.plan import Plan, integers
from distlm.training.compiled.updates import Updates
from distlm.training.compiled.working_set import CHUNK_ROWS, WorkingSet, chunks

Running = Sequence[Plan]
"""While a step runs, this holds its plan."""


class _Positions:
    """This is a list of row numbers whose length changes from step to step."""

    def __init__(self, capacity: int) -> None:
        self.rows, self.count = integers(capacity), integers(1)

    def plan(self, plan: Plan, rows: np.ndarray) -> None:
        plan.put(self.rows, rows, -1, CHUNK_ROWS)
        plan.put(self.count, np.array([len(rows)]))

    def record(self, tape: Tape, out: np.ndarray, read: Callable[[np.ndarray, np.ndarray], None]) -> None:
        """Record tasks that fill `out` with a row for each number."""
        for chunk in chunks(tape, len(self.rows), self.count):
            read(out[chunk], self.rows[chunk])


class LocalRows:
    """These rows come from this worker's own part of a table, and from its other vocabulary shards.

    The methods that record are called in the order in which they stand, with a barrier after each.
    """

    def __init__(self, table: Parameter, updates: Updates, dense: DenseTable | None = None) -> None:
        """A table that is updated as a whole gets these rows' gradients through `dense`."""
        self.table, self._updates, self._dense = table, updates, dense
        self.used = WorkingSet(table.ownership.total, table.value.shape[1])

    @cached_property
    def _positions(self) -> _Positions:
        return _Positions(len(self.used.values))

    def plan(self, plan: Plan) -> None:
        positions = positions_in(self.table.rows, self.used.plan(plan))
        self._positions.plan(plan, positions)
        if self._dense:
            self._scatter.plan(plan, positions)

    def record_read(self, tape: Tape) -> None:
        self._positions.record(tape, self.used.values, self._read)

    def record_arrival(self, tape: Tape) -> None:
        pass

    def record_gradients(self, tape: Tape) -> None:
        if self._dense:
            self._scatter = self._dense.new_scatter(self.used.values)
            for chunk in self.used.chunks(tape):
                self.used.sum_gradients(chunk)

    def record_departure(self, tape: Tape) -> None:
        pass

    def record_update(self, tape: Tape) -> None:
        if self.table.marker is not None:
            self._record_update(tape, self.used, self._positions)

    def _read(self, out: np.ndarray, positions: np.ndarray) -> None:
        self._updates.read(out, self.table, positions)

    def _record_update(self, tape: Tape, working_set: WorkingSet, positions: _Positions) -> None:
        for chunk in working_set.chunks(tape):
            self._updates.update(self.table, positions.rows[chunk], working_set.sum_gradients(chunk))


class OwnedRows(LocalRows):
    """These rows are spread over several owners, of which this worker is one.

    `wanted` holds this worker's rows in the order in which they travel, and `served` holds those that it
    sends to all the workers. Each takes gradients on the way back.
    """

    def record_read(self, tape: Tape) -> None:
        (capacity, width), owned = self.used.values.shape, len(self.table.rows)
        most_served = self.table.ownership.owners.size * min(capacity, owned)
        self._wanted, self._served = zeros(capacity, width), zeros(most_served, width)
        self._places, self._requested = _Positions(capacity), _Positions(most_served)
        self._owned = WorkingSet(owned, width)
        self._returned = self._owned.new_use(self._served)
        self._updated = _Positions(len(self._owned.values))
        self._requested.record(tape, self._served, self._read)

    def plan(self, plan: Plan) -> None:
        rows = self.used.plan(plan)
        route = plan.routes[self] = Route(self.table.ownership, rows)
        arrivals = np.full(len(rows), -1)
        arrivals[route.places] = np.arange(len(route.places))
        self._positions.plan(plan, arrivals)
        self._places.plan(plan, route.places)
        self._requested.plan(plan, route.requested)
        self._owned.want(self._returned, route.requested)
        self._updated.plan(plan, self._owned.plan(plan))

    def start_exchange(self, plan: Plan, to_owners: bool) -> Wait:
        return plan.routes[self].start(
            torch.from_numpy(self._wanted), torch.from_numpy(self._served), to_owners
        )

    def record_arrival(self, tape: Tape) -> None:
        self._positions.record(tape, self.used.values, lambda out, rows: gather_rows(out, self._wanted, rows))

    def record_gradients(self, tape: Tape) -> None:
        for chunk in () if self.table.frozen else self.used.chunks(tape):
            self.used.sum_gradients(chunk)

    def record_departure(self, tape: Tape) -> None:
        if not self.table.frozen:
            self._places.record(
                tape, self._wanted, lambda out, rows: gather_rows(out, self.used.values, rows)
            )

    def record_update(self, tape: Tape) -> None:
        if not self.table.frozen:
            self._record_update(tape, self._owned, self._updated)


def record_fetch(tape: Tape, tables: Sequence[LocalRows], running: Running) -> None:
    """Record what fills the tables' working sets. The exchanges of all the tables are under way together."""
    for each in tables:
        each.record_read(tape)
    _record_exchange(tape, tables, running, to_owners=False)
    for each in tables:
        each.record_arrival(tape)
    for each in tables:
        if each.table.ownership.shards.size > 1:
            tape.call(partial(_sum_over_shards, each))
    tape.barrier()


def record_return(tape: Tape, tables: Sequence[LocalRows], running: Running) -> None:
    """Record what takes the working sets' gradients to their owners, which then only have to update."""
    for each in tables:
        each.record_departure(tape)
    _record_exchange(tape, [each for each in tables if not each.table.frozen], running, to_owners=True)


def _record_exchange(tape: Tape, tables: Sequence[LocalRows], running: Running, to_owners: bool) -> None:
    def exchange() -> None:
        for wait in [each.start_exchange(running[0], to_owners) for each in spread]:
            wait()

    if spread := [each for each in tables if isinstance(each, OwnedRows)]:
        tape.call(exchange)


def _sum_over_shards(rows: LocalRows) -> None:
    rows.table.ownership.shards.sum(torch.from_numpy(rows.used.values[: rows.used.count[0]]))
