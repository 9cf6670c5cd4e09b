"""The torch back end serves a GPU, bfloat16, and any encoder or output layer that has no kernels.

Its tape is a list of Python functions, and autograd differentiates the loss by the working sets. A plan does
all the index arithmetic on the host, so a step never reads anything back, which would stall a GPU.
`torch_rows` has its row operations, `masks` its dropout, and `graphs` what makes it fast on a GPU.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from distlm.data.examples import Examples
from distlm.model.features.spelling import Spelling
from distlm.model.rows import gather
from distlm.model.softmax import Losses
from distlm.step.back_end import Plan, as_matrix
from distlm.step.graphs import Capture, Fuse, cuda_capture, fused
from distlm.step.masks import Masks
from distlm.step.shard import Shard
from distlm.step.torch_rows import Input, TorchDense, TorchRowOps


def has_fixed_shapes(shard: Shard) -> bool:
    """Say whether every full batch gives the network the same shapes, but for the working sets' lengths."""
    spells = any(isinstance(source, Spelling) for source in shard.features.sources)
    return shard.output.has_fixed_shapes and shard.encoder.uses_ops and not spells


class TorchBackEnd:
    rounds = 1

    def __init__(self, shard: Shard, capture: Capture | None = None, fuse: Fuse | None = None) -> None:
        """A GPU has its own `fuse`, and its own `capture` too if it exchanges nothing."""
        if shard.config.device == "cuda":
            is_alone = shard.mesh.vocab.size == shard.mesh.data.size == 1 and not shard.config.train.late_rows
            capture, fuse = capture or (cuda_capture() if is_alone else None), fuse or fused
        self._shard, self.ops, self._masks = shard, TorchRowOps(shard, capture), Masks(shard)
        output, ops = shard.output, self.ops
        for parameter in (*shard.encoder_parameters, *output.parameters):
            if parameter.marker is None:
                ops.dense_tables[parameter] = TorchDense(parameter, ops)
        self._tables = [source.table for source in shard.features.sources]
        self._tables += [shard.ngrams.table] if shard.ngrams else []
        for table in (*output.parameters, *self._tables):
            if table not in ops.dense_tables or table.tied:
                ops.working_set(table)
        self._terms, self._indices, self._streams = Input(ops), Input(ops), Input(ops)
        self._look_ups = [Input(ops) for _ in self._tables]
        self._loss = output.table.value.new_zeros((), dtype=torch.float64)
        self._fused_draw = fuse and fuse(self._masks.draw)
        self._fused_losses = fuse(self._losses) if fuse and has_fixed_shapes(shard) else None

    def plan(self, plan: Plan, examples: Examples) -> None:
        shard, sets = self._shard, self.ops.working_sets
        lists, arrays = shard.output.plan(
            shard.order.rows_of(examples.targets), examples.contexts, plan.key, plan.first
        )
        self._terms.plan(plan, *(sets[shard.output.table].slots_of(rows) for rows in lists), *arrays)
        words, indices = shard.encoder.read(examples.contexts, shard.order.size)
        self._indices.plan(plan, *indices)
        look_ups = [source.plan(words) for source in shard.features.sources]
        look_ups += [[shard.ngrams.rows_of(examples.contexts)]] if shard.ngrams else []
        for table, planned, (rows, *others) in zip(self._tables, self._look_ups, look_ups, strict=True):
            planned.plan(plan, sets[table].slots_of(rows), *others)
        self._streams.plan(plan, *self._masks.plan(plan))

    def record_preparation(self) -> None:
        pass

    def record_round(self, number: int) -> None:
        self.ops.tape.call(self._differentiate)

    def loss(self, plan: Plan) -> Tensor:
        return self._loss.clone()

    def _losses(self, rows: Sequence[Tensor], tables: Sequence[Tensor], kept: Tensor | None) -> Losses:
        """Run the network. `rows` are the working sets of its look-ups, and `tables` the output layer's."""
        shard, slots = self._shard, [each.tensors for each in self._look_ups]
        terms = [source.features(rows[at], *slots[at]) for at, source in enumerate(shard.features.sources)]
        x, ngrams = reduce(torch.add, terms), gather(rows[-1], *slots[-1]).sum(1) if shard.ngrams else None
        states = shard.encoder.states(x.flatten(1), self._masks.dropout(kept), self._indices.tensors, ngrams)
        return shard.output.losses(states.to(x.dtype), tables, *self._terms.tensors)

    def _differentiate(self) -> None:
        shard, ops, config = self._shard, self.ops, self._shard.config
        rows = {
            table: used.values.tensor.detach().requires_grad_() for table, used in ops.working_sets.items()
        }
        whole = {table: table.value.detach().requires_grad_() for table in ops.dense_tables}
        whole |= zip(shard.encoder_parameters, shard.encoder.train().parameters(), strict=True)

        draw, losses_of = self._masks.draw, self._losses
        if self._fused_draw and ops.plan.size == len(shard.share):  # A short batch is not worth compiling.
            draw, losses_of = self._fused_draw, self._fused_losses or losses_of
            for values in rows.values():
                torch._dynamo.maybe_mark_dynamic(values, 0)
        losses, log_normalisers, in_tiles = losses_of(
            [rows[table] for table in self._tables],
            [whole[table] if table in whole else rows[table] for table in shard.output.parameters],
            draw(*self._streams.tensors) if self._streams.tensors else None,
        )
        weight, penalty = 1 / config.train.batch_size, config.softmax.normalizer_penalty
        objective = (losses + penalty * log_normalisers.square()).sum() * weight

        leaves = [*rows.values(), *whole.values(), *([log_normalisers] if in_tiles else [])]
        gradients = list(torch.autograd.grad(objective, leaves, allow_unused=True))
        tiles = in_tiles(gradients.pop(), weight) if in_tiles else None
        for used, gradient in zip(ops.working_sets.values(), gradients[: len(rows)], strict=True):
            used.gradient = gradient
        for table, gradient in zip(whole, gradients[len(rows) :], strict=True):
            dense = ops.dense_tables[table]
            if tiles and table is shard.output.table:
                dense.receive(tiles)
            else:  # The rule overwrites a gradient, and autograd may give two weights the same memory.
                gradient = torch.zeros_like(table.value) if gradient is None else gradient.clone()
                dense.receive([(slice(0, dense.shape[0]), as_matrix(gradient))])
        self._loss.copy_(losses.detach().sum(dtype=torch.float64))
