"""An exchange brings a step's rows from their owners, and takes their gradients back.

With `train.late_rows`, both journeys run behind arithmetic. The gradients of step t - 1 travel during the
first half of step t. The owners then update their rows and send those of step t + 1, which travel during the
second half. So a step's rows lack the gradients of the step before it, on any layout. Between steps those
gradients are pending, and belong to the run's state. Rows that were fetched ahead can be fetched again.
"""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distlm.model.devices import to_device
from distlm.model.parameter import Parameter
from distlm.parallel.mesh import Wait
from distlm.parallel.ownership import Route, find_route, positions_in
from distlm.step.back_end import Matrix, Plan, PlanRows, Rates, RowOps, WorkingSet

Pending = dict[Parameter, tuple[np.ndarray, Tensor]]
"""For each table, these are distinct positions among this worker's rows, and their gradients."""


class _Update(NamedTuple):
    requests: list[tuple[np.ndarray, np.ndarray]]
    size: int
    """The message of gradients has so many numbers."""
    plan: Plan


class _Journey(NamedTuple):
    route: Route
    serving: Plan
    update: _Update


def _arrived() -> None:
    pass


class Exchange:
    def __init__(self, tables: Mapping[Parameter, WorkingSet], ops: RowOps[Any, Any]) -> None:
        self._tables, self._ops, self._owners = tables, ops, ops.shard.mesh.data
        most = {
            table: self._owners.size * min(used.capacity, len(table.rows)) for table, used in tables.items()
        }
        wanted = sum(used.capacity * used.width for used in tables.values())
        served = sum(max(most[table], 1) * used.width for table, used in tables.items())
        self._served, self._sums = ops.new_message(served), ops.new_message(wanted)
        is_alone = self._owners.size == 1  # A lone owner reads its messages where it wrote them.
        self._wanted = self._served if is_alone else ops.new_message(wanted)
        self._returned = self._sums if is_alone else ops.new_message(served)

        with ops.another_tape() as self._serving:
            self._plan_serving = [ops.serve(self._served, table, most[table]) for table in tables]
        with ops.another_tape() as self._updating:
            self._plan_updates = [
                None if table.frozen else ops.update_from(table, self._returned, most[table])
                for table in tables
            ]
        self._plan_offsets: list[tuple[int, PlanRows]] = []
        self._planning = threading.Lock()  # `restore` may plan an update while the next step is planned.
        self._await_rows = self._await_gradients = _arrived
        self._fetched: Plan | None = None
        self._unsent: Route | None = None
        self._pending: _Update | None = None

    def record_arrival(self) -> None:
        self._ops.tape.call(lambda: self._await_rows())
        for number, used in enumerate(self._tables.values()):
            self._plan_offsets.append((number, self._ops.unpack(used, self._wanted)))

    def record_sums(self) -> None:
        for number, (table, used) in enumerate(self._tables.items()):
            if not table.frozen:
                self._plan_offsets.append((number, self._ops.pack_gradients(self._sums, used)))

    def plan(self, plan: Plan) -> None:
        lists = [positions_in(table.ownership.shard, used.rows) for table, used in self._tables.items()]
        route = find_route(self._owners, lists, [used.width for used in self._tables.values()])
        plan.journey = _Journey(route, Plan(), self._update_for(route.requests, sum(route.served)))
        for planner, requests in zip(self._plan_serving, route.requests, strict=True):
            planner(plan.journey.serving, *requests)
        for number, plan_offsets in self._plan_offsets:
            plan_offsets(plan, route.offsets[number])

    def fetch(self, plan: Plan, rates: Rates) -> None:
        """Start a step's rows on their way, unless they have been fetched ahead."""
        if self._fetched is not plan:
            route, serving, _ = plan.journey
            self._await_rows()
            self._ops.tensor(self._served, sum(route.served))
            self._ops.tensor(self._sums, sum(route.wanted))
            self._ops.run(self._serving, serving, rates)
            self._fetched, self._await_rows = plan, self._start(route, self._wanted, self._served, False)

    def hold_gradients(self, plan: Plan) -> None:
        """Note that a step's gradients are summed, and ready to leave."""
        self._unsent, _, self._pending = plan.journey

    def send_back(self) -> None:
        if route := self._unsent:
            self._unsent, self._await_gradients = None, self._start(route, self._sums, self._returned, True)

    def update(self, rates: Rates) -> None:
        """Apply the gradients that were last sent back."""
        if self._pending:
            self._await_gradients()
            self._ops.run(self._updating, self._pending.plan, rates)
            self._pending = None

    def pending(self) -> Pending:
        """Return the gradients that are still to be applied here, summed in the order of an update."""
        if not self._pending:
            return {}
        self.send_back()
        self._await_gradients()
        message, found = self._ops.tensor(self._returned, self._pending.size)[:, 0], {}
        requests = self._pending.requests
        for (table, used), (positions, offsets) in zip(self._tables.items(), requests, strict=True):
            if len(positions) and not table.frozen:
                distinct, slots = np.unique(positions, return_inverse=True)
                rows = message.unfold(0, used.width, 1)[to_device(offsets, message.device)]
                sums = rows.new_zeros(len(distinct), used.width)
                found[table] = distinct, sums.index_add_(0, to_device(slots, message.device), rows)
        return found

    def restore(self, pending: Pending) -> None:
        """After the tables have changed, replace the pending gradients, and forget rows fetched ahead."""
        self._await_gradients()
        requests, size = [], 0
        for table, used in self._tables.items():
            positions = pending[table][0] if table in pending else np.zeros(0, np.int64)
            requests.append((positions, size + used.width * np.arange(len(positions))))
            size += used.width * len(positions)
        if size:
            gradients = [pending[table][1].reshape(-1, 1) for table in self._tables if table in pending]
            self._ops.tensor(self._returned, size).copy_(torch.cat(gradients))
        self._fetched = self._unsent = None
        self._pending = self._update_for(requests, size) if size else None

    def _update_for(self, requests: list[tuple[np.ndarray, np.ndarray]], size: int) -> _Update:
        update = _Update(requests, size, Plan())
        with self._planning:
            for planner, own in zip(self._plan_updates, requests, strict=True):
                if planner:
                    planner(update.plan, *own)
        return update

    def _start(self, route: Route, mine: Matrix, owners: Matrix, to_owners: bool) -> Wait:
        if mine is owners:
            return _arrived
        tensors = self._ops.tensor(mine, sum(route.wanted)), self._ops.tensor(owners, sum(route.served))
        return route.start(*tensors, to_owners)
