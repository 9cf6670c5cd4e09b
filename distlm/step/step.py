"""This is the training step. It has five phases, on a CPU and on a GPU alike.

1. Plan: find the distinct rows that the worker's examples use, and tell their owners.
2. Fetch those rows into one compact matrix for each table, its working set.
3. Take the examples through the network and back. Weights are only read.
4. Return the sum of each row's gradients to its owner. Sum the dense gradients over the data shards.
5. Update the rows that this worker owns, and its copy of the dense weights.

Phases 2 to 5 are recorded once, on a tape, which is a list of calls that work on fixed buffers. So a method
named `record_...` runs once and computes nothing. A step loads its plan and replays the tape.

Most distinct rows of a batch are rare words, which only one stretch of its examples uses. So a back end may
take a large batch in three waves: a quarter, a half and a quarter. The step waits only for the rows of the
first wave, and the others arrive while it runs. Likewise, the gradients on rows that the last wave does not
use leave before it starts.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from distlm.data.examples import Examples
from distlm.kernels.scratch import cut
from distlm.model.parameter import Parameter
from distlm.parallel.mesh import Axis, Wait
from distlm.parallel.ownership import Route, positions_in, routes
from distlm.step.back_end import BackEnd, DenseTable, Plan, PlanRows, RowOps, WorkingSet, places_of
from distlm.step.compiled import CompiledBackEnd, can_compile
from distlm.step.on_torch import TorchBackEnd
from distlm.step.schedule import Rate
from distlm.step.shard import Shard

BUCKET_BYTES = 2**21
"""Dense gradients travel in buckets of about this size, while the later ones are still being computed."""

AWAITED, OVERLAPPED = 0, 1
"""A parcel is the rows that travel in one exchange. A step of one wave has only the first of these."""


def step_for(shard: Shard, threads: int) -> "Step":
    return Step(shard, CompiledBackEnd(shard, threads) if can_compile(shard) else TorchBackEnd(shard))


class Step:
    """The tape may hold the addresses of the shard's tensors, so they must stay where they are."""

    _running: Plan

    def __init__(self, shard: Shard, back_end: BackEnd) -> None:
        self._shard, self._back_end, self._ops = shard, back_end, back_end.ops
        self._local, self._spread = list[_OwnRows](), list[_SpreadRows]()
        for table, used in self._ops.working_sets.items():
            if table.ownership.owners.size > 1:
                self._spread.append(_SpreadRows(table, used, self._ops, min(back_end.waves, 2)))
            else:
                self._local.append(_OwnRows(table, used, self._ops))
        self._waits: list[Wait] = []
        self._record_fetch()
        self._record_examples()
        gradients = self._record_return()
        self._record_update(gradients)

    def plan(self, step: int, examples: Examples) -> Plan:
        """Do the work that needs no weights, for the shard's share of a step's batch.

        This may be called on another thread, while the step before runs.
        """
        plan = Plan(self._shard.config.seed, step, self._shard.share.start, examples.size)
        for used in self._ops.working_sets.values():
            used.clear()
        self._back_end.plan(plan, examples)
        for local in self._local:
            local.plan(plan, positions_in(local.table.rows, local.used.rows))
        if self._spread:
            lists = [spread.lists() for spread in self._spread]
            found = iter(routes(self._shard.mesh.data, [rows for own in lists for rows in own]))
            for spread, own in zip(self._spread, lists, strict=True):
                spread.plan(plan, [next(found) for _ in own])
        plan.counts = {used: used.count for used in self._ops.working_sets.values()}
        return plan

    def run(self, plan: Plan, rate: Rate) -> Tensor:
        """Update the weights by the gradient of the batch's loss over its size. Return the examples' loss."""
        if rate.begins_epoch:
            self._shard.begin_epoch()
        any_parameter = self._shard.parameters[0]  # All of them have decayed alike.
        decay = np.array([any_parameter.applied_decay(), any_parameter.applied_decay(rate.shrink)])
        self._running = plan
        self._ops.run(plan, decay, {group: group.factors(rate) for group in self._shard.groups})
        self._shard.defer_decay(rate)
        return self._back_end.loss(plan)

    def _record_fetch(self) -> None:
        self._record_serving(AWAITED)
        self._back_end.record_preparation()
        for local in self._local:
            local.record_read()
        self._record_arrival(AWAITED)
        for table, used in self._ops.working_sets.items():
            if table.ownership.shards.size > 1:  # Each vocabulary shard has filled in its own rows.
                self._ops.tape.call(partial(self._sum_over, table.ownership.shards, used))
        self._ops.tape.barrier()

    def _record_examples(self) -> None:
        if self._back_end.waves > 1:
            self._record_serving(OVERLAPPED)
            self._back_end.record_wave(0)
            self._record_arrival(OVERLAPPED)
            self._back_end.record_wave(1)
            self._ops.tape.barrier()
            self._record_sending_back(OVERLAPPED)
        self._back_end.record_wave(self._back_end.waves - 1)
        self._ops.tape.barrier()

    def _record_return(self) -> dict[DenseTable, Tensor]:
        """Return the dense tables' summed gradients.

        A lone data shard has none to sum. It updates each block as soon as it has its gradient, while that is
        in the cache.
        """
        for local in self._local:
            local.record_dense_gradients()
        self._record_sending_back(AWAITED)
        self._ops.tape.barrier()
        if self._shard.mesh.data.size == 1:
            return {}
        gradients = self._record_sums(list(self._ops.dense_tables.values()))
        self._record_wait()
        return gradients

    def _record_update(self, gradients: dict[DenseTable, Tensor]) -> None:
        for table in self._ops.dense_tables.values():
            table.record_update(gradients.get(table))
        for own in (*self._local, *(spread.own_rows for spread in self._spread)):
            own.record_update()

    def _record_serving(self, parcel: int) -> None:
        """Record the start of a parcel's way from the owners, which `_record_arrival` completes."""
        for spread in self._spread:
            spread.parcels[parcel].record_read()
        self._record_exchange(self._spread, parcel, to_owners=False)

    def _record_arrival(self, parcel: int) -> None:
        if self._spread:
            self._record_wait()
        for spread in self._spread:
            spread.parcels[parcel].record_arrival(is_first=parcel == AWAITED)

    def _record_sending_back(self, parcel: int) -> None:
        trained = [spread for spread in self._spread if not spread.table.frozen]
        for spread in trained:
            spread.parcels[parcel].record_sums()
        self._record_exchange(trained, parcel, to_owners=True)

    def _record_exchange(self, tables: Sequence["_SpreadRows"], parcel: int, to_owners: bool) -> None:
        def start() -> None:
            self._waits += [spread.parcels[parcel].start(self._running, to_owners) for spread in tables]

        if tables:
            self._ops.tape.call(start)

    def _record_sums(self, tables: Sequence[DenseTable]) -> dict[DenseTable, Tensor]:
        """Record the writing of the tables' gradients to one buffer, and the start of each bucket's sum."""
        axis, gradients = self._shard.mesh.data, {}
        buffer = self._shard.parameters[0].value.new_zeros(sum(table.size for table in tables))

        def start_sum(part: Tensor) -> None:
            self._waits.append(axis.start_sum(part))

        start = sent = 0  # A bucket may span tables. Its sum starts once the buffer is filled to its end.
        for table in tables:
            gradient = gradients[table] = buffer[start : start + table.size].view(table.shape)
            for bucket in cut(len(table.blocks), gradient.nbytes // (BUCKET_BYTES * self._ops.threads)):
                table.record_gradient(gradient, table.blocks[bucket])
                filled = start + table.blocks[bucket][-1].stop * table.shape[1]
                if filled == len(buffer) or buffer[sent:filled].nbytes >= BUCKET_BYTES:
                    self._ops.tape.call(partial(start_sum, buffer[sent:filled]))
                    sent = filled
            start += table.size
        return gradients

    def _record_wait(self) -> None:
        def wait() -> None:
            while self._waits:
                self._waits.pop(0)()

        self._ops.tape.call(wait)

    def _sum_over(self, shards: Axis, used: WorkingSet) -> None:
        shards.sum(self._ops.tensor(used.values, self._running.counts[used]))


class _OwnRows:
    """These are the rows of this worker's part of a table that a working set uses."""

    def __init__(self, table: Parameter, used: WorkingSet, ops: RowOps) -> None:
        self.table, self.used, self._ops = table, used, ops
        self._planners: list[PlanRows] = []

    def plan(self, plan: Plan, positions: np.ndarray) -> None:
        for planner in self._planners:
            planner(plan, positions)

    def record_read(self) -> None:
        self._planners.append(self._ops.read(self.used.values, self.table))

    def record_dense_gradients(self) -> None:
        """The exact softmax updates its whole table, and so takes the gradients of tied features too."""
        if dense := self._ops.dense_tables.get(self.table):
            self._planners.append(dense.add_rows(self.used))

    def record_update(self) -> None:
        if self.table.marker is not None:
            self._planners.append(self._ops.update(self.table, self.used))


class _SpreadRows:
    """These are rows of a table that has several owners, of which this worker is one."""

    def __init__(self, table: Parameter, used: WorkingSet, ops: RowOps, parcels: int) -> None:
        self.table, self._used = table, used
        self.own_rows = _OwnRows(table, ops.new_set(len(table.rows), used.width), ops)
        self.parcels = [_Parcel(table, used, self.own_rows.used, ops) for _ in range(parcels)]

    def lists(self) -> list[np.ndarray]:
        """Return the lists of rows for `routes`: each parcel's to fetch, then each parcel's to return."""
        positions = positions_in(self.table.ownership.shard, self._used.rows)
        if len(self.parcels) == 1:
            return [positions]
        first, last = self._used.used_by(0), self._used.used_by(-1)
        return [np.where(mask, positions, -1) for mask in (first, ~first, last, ~last)]

    def plan(self, plan: Plan, found: list[Route]) -> None:
        count, owned = len(self.parcels), self.own_rows.used
        owned.clear()
        for parcel, fetch, back in zip(self.parcels, found[:count], found[-count:], strict=True):
            parcel.plan(plan, fetch, back)
        self.own_rows.plan(plan, owned.rows)


class _Parcel:
    """`wanted` holds this worker's rows as they travel, and `served` those that it sends to all the workers.

    Each takes gradients on the way back.
    """

    _plan_read: PlanRows
    _plan_arrival: PlanRows
    _plan_sums: PlanRows

    def __init__(self, table: Parameter, used: WorkingSet, owned: WorkingSet, ops: RowOps) -> None:
        self._table, self._used, self._ops = table, used, ops
        most_served = table.ownership.owners.size * min(used.capacity, len(table.rows))
        self._wanted = ops.new_matrix(used.capacity, used.width)
        self._served = ops.new_matrix(most_served, used.width)
        self._returned = owned.new_use(self._served)

    def plan(self, plan: Plan, fetch: Route, back: Route) -> None:
        plan.routes[self] = fetch, back
        self._plan_read(plan, fetch.requested)
        self._plan_arrival(plan, places_of(fetch.places, self._used.count))
        if not self._table.frozen:
            self._plan_sums(plan, back.places)
            self._returned.plan(plan, back.requested)

    def record_read(self) -> None:
        self._plan_read = self._ops.read(self._served, self._table)

    def record_arrival(self, is_first: bool) -> None:
        """The first parcel fills the others' slots with zeros, and they add to those."""
        self._plan_arrival = self._ops.gather(self._used.values, self._wanted, add=not is_first)

    def record_sums(self) -> None:
        self._plan_sums = self._ops.sum(self._wanted, self._used)

    def start(self, plan: Plan, to_owners: bool) -> Wait:
        fetch, back = plan.routes[self]
        route = back if to_owners else fetch
        wanted = self._ops.tensor(self._wanted, len(route.places))
        return route.start(wanted, self._ops.tensor(self._served, len(route.requested)), to_owners)
