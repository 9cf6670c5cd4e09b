"""The compiled step has four parts, which its threads share task by task.

1. Fetch the distinct rows that the worker's examples use, from their owners if those are other workers.
2. Take the examples through the network and back. Weights are only read.
3. Sum the gradients on each row, and return them to the row's owner. Sum the dense ones over the data axis.
4. Update the rows that this worker owns, and its copy of the dense weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distlm.config.schema import TrainConfig
from distlm.data.examples import Examples as Batch
from distlm.kernels.scratch import Scratch
from distlm.kernels.tape import Tape
from distlm.model.compiled import has_kernels
from distlm.model.compiled.encoder import CompiledEncoder, is_compiled
from distlm.model.encoders.long import LongEncoder
from distlm.model.softmax.exact import ExactSoftmax
from distlm.model.softmax.sampled import SampledSoftmax
from distlm.model.softmax.tree import TreeSoftmax
from distlm.step.compiled.dense import DenseUpdate, PartialSums
from distlm.step.compiled.exact import CompiledExact
from distlm.step.compiled.examples import Examples
from distlm.step.compiled.exchange import AWAITED, OVERLAPPED, Exchange, SpreadRows
from distlm.step.compiled.features import CompiledFeatures, CompiledRuns
from distlm.step.compiled.plan import Plan
from distlm.step.compiled.rows import LocalRows, sum_over_shards
from distlm.step.compiled.sparse import CompiledSampled, CompiledTree
from distlm.step.compiled.tables import Tables
from distlm.step.compiled.updates import Updates
from distlm.step.schedule import Rate
from distlm.step.shard import Shard

_OUTPUTS: dict[type, Any] = {
    ExactSoftmax: CompiledExact,
    SampledSoftmax: CompiledSampled,
    TreeSoftmax: CompiledTree,
}


def can_compile(shard: Shard) -> bool:
    is_float32 = has_kernels(shard.output.table.value) and shard.config.softmax.precision == "float32"
    return is_float32 and is_compiled(shard.encoder) and type(shard.output) in _OUTPUTS


class CompiledStep:
    """The tape holds the addresses of the shard's tensors, so they must stay where they are."""

    def __init__(self, shard: Shard, threads: int) -> None:
        config: TrainConfig = shard.config
        self._shard, self._threads, self._updates = shard, threads, Updates()
        self._examples = examples = Examples(
            config, shard.mesh.data.size, shard.encoder.width, threads, shard.output.is_sparse
        )
        self._tables = tables = Tables(shard.encoder_parameters)
        self._output = _OUTPUTS[type(shard.output)](shard.output, examples, tables)
        features = CompiledRuns if isinstance(shard.encoder, LongEncoder) else CompiledFeatures
        self._features = features(shard, examples, tables.working_set)
        self._encoder = CompiledEncoder(shard.encoder)
        self._partial_sums: dict[Tensor, PartialSums] = {
            weight: tables.dense(parameter).new_partial_sums(len(self._output.waves[0]))
            for weight, parameter in zip(shard.encoder.parameters(), shard.encoder_parameters, strict=True)
        }
        self._local, self._spread = list[LocalRows](), list[SpreadRows]()
        for table, used in tables.by_row.items():
            if table.ownership.owners.size > 1:
                self._spread.append(SpreadRows(table, used, self._updates, len(self._output.waves)))
            else:
                self._local.append(LocalRows(table, used, self._updates, tables.whole.get(table)))
        self._exchange = Exchange(self._spread, shard.mesh.data)
        self._tape = self._record()

    def plan(self, step: int, examples: Batch, first: int) -> Plan:
        plan = Plan(self._shard.config.seed, step, first, examples.size)
        self._examples.plan(plan)
        self._output.plan(plan, self._shard.order.rows_of(examples.targets), examples.contexts)
        self._features.plan(plan, examples.contexts)
        for rows in self._local:
            rows.plan(plan)
        self._exchange.plan(plan)
        return plan

    def run(self, plan: Plan, rate: Rate) -> Tensor:
        shard = self._shard
        self._updates.set_rate(rate, shard.parameters[0], shard.config.optimizer.name == "adamw")
        self._exchange.load(plan)
        plan.load()
        self._tape.run(self._threads)
        shard.defer_decay(rate)
        return torch.as_tensor(self._examples.losses[: plan.size].sum(dtype=np.float64))

    def _record(self) -> Tape:
        tape = Tape()
        self._record_fetch(tape)
        self._record_examples(tape)
        self._record_update(tape)
        return tape

    def _record_fetch(self, tape: Tape) -> None:
        self._exchange.record_fetch(tape, AWAITED)
        self._encoder.record_packing(tape, training=True)
        for rows in self._local:
            rows.record_read(tape)
        self._exchange.record_arrival(tape, AWAITED)
        for table, used in self._tables.by_row.items():
            if table.ownership.shards.size > 1:
                tape.call(partial(sum_over_shards, table, used))
        tape.barrier()
        self._features.record_words(tape)

    def _record_examples(self, tape: Tape) -> None:
        *earlier, last = self._output.waves
        if earlier:
            first, middle = earlier
            self._exchange.record_fetch(tape, OVERLAPPED)
            self._output.record(tape, first, self._encode)
            self._exchange.record_arrival(tape, OVERLAPPED)
            tape.barrier()
            self._output.record(tape, middle, self._encode)
            tape.barrier()
            self._exchange.record_return(tape, OVERLAPPED)
        self._output.record(tape, last, self._encode)

    def _record_update(self, tape: Tape) -> None:
        whole = list(self._tables.whole.values())
        dense = DenseUpdate(whole, self._updates, self._shard.mesh.data, self._threads)
        self._features.record_word_gradients(tape)
        for rows in self._local:
            rows.record_dense_gradients(tape)
        self._exchange.record_return(tape, AWAITED)
        tape.barrier()
        dense.record_sums(tape)
        self._exchange.record_wait(tape)

        dense.record_updates(tape)
        for rows in (*self._local, *(each.own_rows for each in self._spread)):
            rows.record_update(tape)

    def _encode(self, task: int, block: slice, scratch: Scratch) -> Callable[[np.ndarray], None]:
        x, runs = self._features.gather(block, scratch)
        masks = partial(self._examples.mask, block, scratch)
        backward = self._encoder.forward(self._examples.z[block, :-1], x, scratch, masks, runs)

        def add_product(weight: Tensor, left: np.ndarray, right: np.ndarray) -> None:
            self._partial_sums[weight].add_product(task, left, right)

        return lambda grad_states: backward(grad_states, add_product)
