"""This is the training step. It has five phases, on a CPU and on a GPU alike.

1. Plan: find the distinct rows that the worker's examples use, and tell their owners.
2. Fetch those rows into one compact matrix for each table, its working set.
3. Take the examples through the network and back. Weights are only read.
4. Return the sum of each row's gradients to its owner. Sum the dense gradients over the data shards.
5. Update the rows that this worker owns, and its copy of the dense weights.

Phases 2 to 5 are recorded once, on a tape, which is a list of calls that work on fixed buffers. So a method
named `record_...` runs once and computes nothing. A step loads its plan and replays the tape.

`exchange` has the owners' side of the rows, and says how `train.late_rows` moves it behind phase 3.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from torch import Tensor

from distlm.data.examples import Examples
from distlm.kernels.scratch import cut
from distlm.model.parameter import Parameter
from distlm.parallel.mesh import Axis, Wait
from distlm.parallel.ownership import positions_in
from distlm.step.back_end import BackEnd, DenseTable, Plan, PlanRows, Rates, WorkingSet
from distlm.step.compiled import CompiledBackEnd, can_compile
from distlm.step.exchange import Exchange, Pending
from distlm.step.on_torch import TorchBackEnd
from distlm.step.schedule import Rate
from distlm.step.shard import Shard

BUCKET_BYTES = 2**21
"""Dense gradients travel in buckets of about this size, while the later ones are still being computed."""


def step_for(shard: Shard, threads: int) -> "Step":
    return Step(shard, CompiledBackEnd(shard, threads) if can_compile(shard) else TorchBackEnd(shard))


class Step:
    """The tape may hold the addresses of the shard's tensors, so they must stay where they are."""

    _plan: Plan
    _following: Plan | None
    _rates: Rates

    def __init__(self, shard: Shard, back_end: BackEnd) -> None:
        self._shard, self._back_end, self._ops = shard, back_end, back_end.ops
        self._is_late = shard.config.train.late_rows
        self._local, travelling = dict[Parameter, WorkingSet](), dict[Parameter, WorkingSet]()
        for table, used in self._ops.working_sets.items():
            travels = table.ownership.owners.size > 1 or (self._is_late and table.marker is not None)
            (travelling if travels else self._local)[table] = used
        self._exchange = Exchange(travelling, self._ops) if travelling else None
        self._planners: list[tuple[Parameter, PlanRows]] = []
        self._waits: list[Wait] = []
        self._record_fetch()
        self._record_examples()
        self._record_update(self._record_return())

    def plan(self, step: int, examples: Examples, await_turn: Callable[[], object] = lambda: None) -> Plan:
        """Do the work that needs no weights, for the shard's share of a step's batch.

        This may be called on another thread, while an earlier step runs. The torch back end lets several
        threads plan at once, if `await_turn` waits until the step before has been planned.
        """
        plan = Plan(self._shard.config.seed, step, self._shard.share.start, examples.size)
        for used in self._ops.working_sets.values():
            used.clear()
        self._back_end.plan(plan, examples)
        positions = {table: positions_in(table.rows, used.rows) for table, used in self._local.items()}
        for table, planner in self._planners:
            planner(plan, positions[table])
        if self._exchange:
            await_turn()
            self._exchange.plan(plan)
        plan.counts = {used: used.count for used in self._ops.working_sets.values()}
        return plan

    def run(self, plan: Plan, rate: Rate, following: Plan | None = None) -> Tensor:
        """Update the weights by the gradient of the batch's loss over its size. Return the examples' loss.

        Late rows are fetched ahead for the `following` step, which all workers or none must give.
        """
        if rate.begins_epoch:
            self.begin_epoch()
        any_parameter = self._shard.parameters[0]  # All of them have decayed alike.
        before, after = any_parameter.applied_decay(), any_parameter.applied_decay(rate.shrink)
        factors = {group: group.factors(rate) for group in self._shard.groups}
        self._plan, self._following, self._rates = plan, following, Rates(np.array([before, after]), factors)
        if self._exchange:
            self._exchange.fetch(plan, Rates(np.array([before, before]), factors))
        self._ops.run(self._ops.tape, plan, self._rates)
        if self._exchange and not self._is_late:
            self._exchange.update(self._rates)
        self._shard.defer_decay(rate)
        return self._back_end.loss(plan)

    def pending(self) -> Pending:
        return self._exchange.pending() if self._exchange else {}

    def restore(self, pending: Pending) -> None:
        if self._exchange:
            self._exchange.restore(pending)

    def begin_epoch(self) -> None:
        """Empty the tables that last an epoch, and drop their pending gradients."""
        pending = self.pending()
        groups = (group for group in self._shard.groups if group.lasts_an_epoch)
        for table in (table for group in groups for table in group.parameters):
            pending.pop(table, None)
            for tensor in (table.value, *table.moments.values()):
                tensor.zero_()
        self.restore(pending)

    def _record_fetch(self) -> None:
        self._back_end.record_preparation()
        self._planners += [(table, self._ops.read(used, table)) for table, used in self._local.items()]
        if self._exchange:
            self._exchange.record_arrival()
            # Late gradients leave now. Any sooner, they would delay the dense weights and the loop's calls.
            self._ops.tape.call(self._exchange.send_back)
        for table, used in self._ops.working_sets.items():
            if table.ownership.shards.size > 1:  # Each vocabulary shard has filled in its own rows.
                self._ops.tape.call(partial(self._sum_over, table.ownership.shards, used))
        self._ops.tape.barrier()

    def _record_examples(self) -> None:
        for number in range(self._back_end.rounds):
            self._back_end.record_round(number)
            if self._exchange and self._is_late and number == (self._back_end.rounds - 1) // 2:
                self._ops.tape.call(partial(self._update_and_fetch_ahead, self._exchange))
        self._ops.tape.barrier()

    def _update_and_fetch_ahead(self, exchange: Exchange) -> None:
        exchange.update(self._rates)
        if self._following:
            exchange.fetch(self._following, self._rates)

    def _record_return(self) -> dict[DenseTable, Tensor]:
        """Return the dense tables' gradients, or their directions where a rule needs whole matrices.

        A lone data shard updates any other table a block at a time, while its gradient is in the cache.
        """
        ops, axis, exchange = self._ops, self._shard.mesh.data, self._exchange
        for table, used in self._local.items():
            if dense := ops.dense_tables.get(table):  # The exact softmax takes tied features' gradients too.
                self._planners.append((table, dense.add_rows(used)))
        ops.tape.barrier()

        tables = ops.dense_tables.values()
        by_updater = [[table for table in tables if table.parameter.updater == at] for at in range(axis.size)]
        edges = accumulate((sum(table.size for table in own) for own in by_updater), initial=0)
        owned = [range(*pair) for pair in pairwise(edges)]
        matrices, gradients = self._new_gradients([table for own in by_updater for table in own])
        for matrix, gradient in gradients.items():
            matrix.record_gradient(gradient, matrix.blocks)
        if is_shared := bool(gradients) and axis.size > 1:
            self._record_start(partial(axis.start_sum_to_owners, matrices, owned))
        if axis.size > 1:
            gradients |= self._record_sums([table for table in tables if table not in gradients])
        if exchange:
            exchange.record_sums()
            ops.tape.call(lambda: exchange.hold_gradients(self._plan))
            if not self._is_late:
                ops.tape.call(exchange.send_back)
        if axis.size > 1:
            ops.tape.call(self._wait)

        ops.tape.barrier()
        ops.direct([(table, gradients[table]) for table in by_updater[axis.rank]])
        if is_shared:
            ops.tape.call(partial(axis.send_from_owners, matrices, owned))
        return gradients

    def _record_update(self, gradients: dict[DenseTable, Tensor]) -> None:
        for dense in self._ops.dense_tables.values():
            dense.record_update(gradients.get(dense))
        for table, used in self._local.items():
            if table.marker is not None:
                self._planners.append((table, self._ops.update(table, used)))

    def _new_gradients(self, tables: Sequence[DenseTable]) -> tuple[Tensor, dict[DenseTable, Tensor]]:
        """Return one vector, and each table's part of it."""
        sizes = [table.size for table in tables]
        buffer = self._shard.parameters[0].value.new_zeros(sum(sizes))
        return buffer, {
            table: part.view(table.shape) for table, part in zip(tables, buffer.split(sizes), strict=True)
        }

    def _record_sums(self, tables: Sequence[DenseTable]) -> dict[DenseTable, Tensor]:
        """Record the writing of gradients that every data shard needs, and the start of each bucket's sum."""
        buffer, gradients = self._new_gradients(tables)
        start = sent = 0  # A bucket may span tables. Its sum starts once the buffer is filled to its end.
        for table, gradient in gradients.items():
            for bucket in cut(len(table.blocks), gradient.nbytes // (BUCKET_BYTES * self._ops.threads)):
                table.record_gradient(gradient, table.blocks[bucket])
                filled = start + table.blocks[bucket][-1].stop * table.shape[1]
                if filled == len(buffer) or buffer[sent:filled].nbytes >= BUCKET_BYTES:
                    self._record_start(partial(self._shard.mesh.data.start_sum, buffer[sent:filled]))
                    sent = filled
            start += table.size
        return gradients

    def _record_start(self, start: Callable[[], Wait]) -> None:
        self._ops.tape.call(lambda: self._waits.append(start()))

    def _wait(self) -> None:
        while self._waits:
            self._waits.pop(0)()

    def _sum_over(self, shards: Axis, used: WorkingSet) -> None:
        shards.sum(self._ops.tensor(used.values, self._plan.counts[used]))
