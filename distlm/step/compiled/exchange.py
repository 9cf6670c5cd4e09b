"""The exchange fetches rows from their owners, and returns their gradients, partly while examples run.

Most distinct rows of a batch are rare words, which only one stretch of its examples uses. So a large batch
is taken in three waves: a quarter, a half and a quarter. The step waits only for the rows of the first wave,
and the others arrive while it runs. Likewise, the gradients on rows that the last wave does not use leave
before it starts.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from distlm.kernels.rows import add_rows
from distlm.kernels.scratch import zeros
from distlm.kernels.tape import Tape
from distlm.kernels.update import gather_rows
from distlm.model.parameter import Parameter
from distlm.parallel.mesh import Axis, Wait
from distlm.parallel.ownership import Route, positions_in, routes
from distlm.step.compiled.plan import Plan
from distlm.step.compiled.rows import LocalRows
from distlm.step.compiled.updates import Updates
from distlm.step.compiled.working_set import Positions, RowSums, WorkingSet, places_of

AWAITED, OVERLAPPED = 0, 1
"""Rows travel in these two groups. A step of one wave has only the first."""


class _Group:
    """`wanted` holds this worker's rows as they travel, and `served` those that it sends to all the workers.

    Each takes gradients on the way back.
    """

    def __init__(self, table: Parameter, used: WorkingSet, owned: WorkingSet) -> None:
        capacity, width = used.values.shape
        most_served = table.ownership.owners.size * min(capacity, len(table.rows))
        self.wanted, self.served = zeros(capacity, width), zeros(most_served, width)
        self.arrivals, self.requested = Positions(capacity), Positions(most_served)
        self.sums, self.returned = RowSums(used, self.wanted), owned.new_use(self.served)


class SpreadRows:
    """These are rows of a table that has several owners, of which this worker is one."""

    def __init__(self, table: Parameter, used: WorkingSet, updates: Updates, waves: int) -> None:
        self.table, self.used, self._updates = table, used, updates
        self._owned = WorkingSet(len(table.rows), table.value.shape[1])
        self.groups = [_Group(table, used, self._owned) for _ in range(min(waves, 2))]
        self.own_rows = LocalRows(table, self._owned, updates)

    def plan_lists(self, plan: Plan) -> list[np.ndarray]:
        """Return the lists of rows for `routes`: each group's to fetch, then each group's to return."""
        positions = positions_in(self.table.ownership.shard, self.used.plan(plan))
        if len(self.groups) == 1:
            return [positions]
        first, last = (self.used.used_by(wave, len(positions)) for wave in (0, -1))
        return [np.where(mask, positions, -1) for mask in (first, ~first, last, ~last)]

    def plan(self, plan: Plan, count: int, found: list[Route]) -> None:
        """Plan for `count` distinct rows, and the routes of the lists."""
        size = len(self.groups)
        for group, fetch, back in zip(self.groups, found[:size], found[-size:], strict=True):
            plan.routes[group, False], plan.routes[group, True] = fetch, back
            group.requested.plan(plan, fetch.requested)
            group.arrivals.plan(plan, places_of(fetch.places, count))
            group.sums.plan(plan, count, back.places)
            self._owned.want(group.returned, back.requested)
        self.own_rows.plan(plan, are_global=False)

    def record_read(self, tape: Tape, number: int) -> None:
        group = self.groups[number]
        group.requested.record(tape, group.served, lambda out, at: self._updates.read(out, self.table, at))

    def record_arrival(self, tape: Tape, number: int) -> None:
        """Record the copying of a group to its slots. The first fills the others' slots with zeros."""
        group, place = self.groups[number], gather_rows if number == AWAITED else add_rows
        group.arrivals.record(tape, self.used.values, lambda out, at: place(out, group.wanted, at))


class Exchange:
    """This moves the rows of all the spread tables at the same time. Without any, it records nothing."""

    def __init__(self, tables: Sequence[SpreadRows], owners: Axis) -> None:
        self._tables, self._owners = tables, owners
        self._routes: dict[object, Route] = {}
        self._waits: list[Wait] = []

    def plan(self, plan: Plan) -> None:
        if self._tables:
            lists = [each.plan_lists(plan) for each in self._tables]
            found = iter(routes(self._owners, [each for own in lists for each in own]))
            for table, own in zip(self._tables, lists, strict=True):
                table.plan(plan, len(own[0]), [next(found) for _ in own])

    def load(self, plan: Plan) -> None:
        self._routes = plan.routes

    def record_fetch(self, tape: Tape, group: int) -> None:
        """Record the start of a group's way from its owners, which `record_arrival` completes."""
        for each in self._tables:
            each.record_read(tape, group)
        self._record_start(tape, self._tables, group, to_owners=False)

    def record_arrival(self, tape: Tape, group: int) -> None:
        self.record_wait(tape)
        for each in self._tables:
            each.record_arrival(tape, group)

    def record_return(self, tape: Tape, group: int) -> None:
        """Record the sums of a group's gradients, and the start of their way, which `record_wait` ends."""
        trained = [each for each in self._tables if not each.table.frozen]
        for each in trained:
            each.groups[group].sums.record(tape)
        self._record_start(tape, trained, group, to_owners=True)

    def record_wait(self, tape: Tape) -> None:
        if self._tables:
            tape.call(self._wait)

    def _record_start(self, tape: Tape, tables: Sequence[SpreadRows], number: int, to_owners: bool) -> None:
        if tables:
            tape.call(partial(self._start, [each.groups[number] for each in tables], to_owners))

    def _start(self, groups: list[_Group], to_owners: bool) -> None:
        for group in groups:
            buffers = torch.from_numpy(group.wanted), torch.from_numpy(group.served)
            self._waits.append(self._routes[group, to_owners].start(*buffers, to_owners))

    def _wait(self) -> None:
        while self._waits:
            self._waits.pop(0)()
