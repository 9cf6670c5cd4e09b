"""The torch back end serves a GPU, bfloat16, and any encoder or output layer that has no kernels.

Its tape is a list of Python functions, and autograd differentiates the loss by the working sets. A plan does
all the index arithmetic on the host, so a step never reads anything back, which would stall a GPU.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm import randomness
from distlm.data.examples import Examples
from distlm.kernels.dropout import LEVELS, threshold_of
from distlm.kernels.scratch import blocks
from distlm.kernels.tape import Tape
from distlm.model.devices import denormals_flushed, staged, to_common_length, to_device
from distlm.model.parameter import Parameter
from distlm.model.rows import gather, mean_rows
from distlm.step.back_end import (
    DenseTable,
    Plan,
    PlanRequests,
    PlanRows,
    Rates,
    RowOps,
    WorkingSet,
    as_matrix,
    places_of,
)
from distlm.step.graphs import Capture, Graphs, cuda_capture
from distlm.step.shard import Shard

_BLOCK_WEIGHTS = 2**13


class TorchBackEnd:
    rounds = 1

    def __init__(self, shard: Shard, capture: Capture | None = None) -> None:
        """A GPU that exchanges nothing captures its steps as CUDA graphs, unless given another `capture`."""
        is_alone = shard.mesh.vocab.size == shard.mesh.data.size == 1 and not shard.config.train.late_rows
        if not capture and is_alone and shard.config.device == "cuda":
            capture = cuda_capture()
        self._shard, self.ops = shard, _TorchOps(shard, capture)
        output, ops = shard.output, self.ops
        for parameter in (*shard.encoder_parameters, *output.parameters):
            if parameter.marker is None:
                ops.dense_tables[parameter] = _TorchDense(parameter, ops)
        for table in (*output.parameters, *(source.table for source in shard.features.sources)):
            if table not in ops.dense_tables or table.tied:
                ops.working_set(table)
        self._terms, self._indices, self._masks = _Input(ops), _Input(ops), _Input(ops)
        self._ngrams = _Input(ops)
        if shard.ngrams:
            ops.working_set(shard.ngrams.table)
        self._bags = [_Input(ops) for _ in shard.features.sources]
        self._threshold = threshold_of(shard.config.model.dropout)
        self._dropped: list[tuple[str, int]] = []
        self._loss = output.table.value.new_zeros((), dtype=torch.float64)

    def plan(self, plan: Plan, examples: Examples) -> None:
        shard, ops = self._shard, self.ops
        lists, arrays = shard.output.plan(
            shard.order.rows_of(examples.targets), examples.contexts, plan.key, plan.first
        )
        slots = [ops.working_sets[shard.output.table].slots_of(rows) for rows in lists]
        self._terms.plan(plan, *slots, *arrays)

        words, indices = shard.encoder.read(examples.contexts, shard.order.size)
        distinct, mentions = np.unique(words, return_inverse=True)
        self._indices.plan(plan, mentions.reshape(words.shape), *indices)
        for source, bags in zip(shard.features.sources, self._bags, strict=True):
            rows, firsts = source.bags_of(ops.padded(distinct))
            bags.plan(plan, ops.working_sets[source.table].slots_of(rows), firsts)
        if shard.ngrams:
            rows = shard.ngrams.rows_of(examples.contexts)
            self._ngrams.plan(plan, ops.working_sets[shard.ngrams.table].slots_of(rows))
        dropped = list(self._dropped)  # The step that is running may add to it.
        self._masks.plan(plan, *(self._draw_mask(plan, name, width) for name, width in dropped))

    def record_preparation(self) -> None:
        pass

    def record_round(self, number: int) -> None:
        self.ops.tape.call(self._differentiate)

    def loss(self, plan: Plan) -> Tensor:
        return self._loss.clone()

    def _differentiate(self) -> None:
        shard, ops, config = self._shard, self.ops, self._shard.config
        rows = {
            table: used.values.tensor.detach().requires_grad_() for table, used in ops.working_sets.items()
        }
        whole = {table: table.value.detach().requires_grad_() for table in ops.dense_tables}
        whole |= zip(shard.encoder_parameters, shard.encoder.parameters(), strict=True)

        terms = (
            mean_rows(rows[source.table][:, source.table.decayed], *bags.tensors)
            for source, bags in zip(shard.features.sources, self._bags, strict=True)
        )
        features, (mentions, *indices) = reduce(torch.add, terms), self._indices.tensors
        ngrams = gather(rows[shard.ngrams.table], self._ngrams.tensors[0]).sum(1) if shard.ngrams else None
        states = shard.encoder.train().states(
            gather(features, mentions).flatten(1), self._dropout, indices, ngrams
        )
        tables = [whole[table] if table in whole else rows[table] for table in shard.output.parameters]
        losses, log_normalisers, in_tiles = shard.output.losses(states, tables, *self._terms.tensors)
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

    def _draw_mask(self, plan: Plan, name: str, width: int) -> np.ndarray:
        examples = range(plan.first, plan.first + plan.size)
        return randomness.bits(plan.dropout_key(name), examples, width, np.uint16) >= self._threshold

    def _dropout(self, name: str, activation: Tensor) -> Tensor:
        """A plan draws the masks that the encoder has asked for before. Any other is drawn here."""
        if not self._threshold:
            return activation
        if (key := (name, math.prod(activation.shape[1:]))) not in self._dropped:
            self._dropped.append(key)
        kept = dict(zip(self._dropped, self._masks.tensors, strict=False)).get(key)
        if kept is None:
            kept = to_device(self._draw_mask(self.ops.plan, *key), activation.device)
        return activation * kept.view_as(activation).to(activation.dtype).mul_(
            LEVELS / (LEVELS - self._threshold)
        )


class _Input:
    """Each plan gives an input some arrays, which are its `tensors` on the device while that step runs."""

    def __init__(self, ops: "_TorchOps") -> None:
        self._device = ops.device
        self.tensors: list[Tensor] = []

    def plan(self, plan: Plan, *arrays: np.ndarray) -> None:
        plan.inputs.append((self, [staged(array, self._device) for array in arrays]))


class _Matrix:
    """A step may replace the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _TorchSet(WorkingSet):
    gradient: Tensor

    def __init__(self, total: int, width: int) -> None:
        super().__init__(total, width)
        self._values = _Matrix(torch.empty(0, width))

    @property
    def values(self) -> _Matrix:
        return self._values


class _TorchDense(DenseTable):
    def __init__(self, parameter: Parameter, ops: "_TorchOps") -> None:
        super().__init__(parameter, ops.shard.group_of(parameter))
        self.blocks = blocks(self.shape[0], max(_BLOCK_WEIGHTS // self.shape[1], 1))
        self._ops, self._slots = ops, _Input(ops)
        self._used: _TorchSet | None = None

    def receive(self, tiles: Iterable[tuple[slice, Tensor]]) -> None:
        """Take a step's gradient, as tiles of consecutive rows that may be computed when they are wanted."""
        self._tiles, self._written = self._with_rows(tiles), 0

    def _with_rows(self, tiles: Iterable[tuple[slice, Tensor]]) -> Iterator[tuple[slice, Tensor]]:
        # The added row of zeros serves the slot -1.
        by_slot = None if self._used is None else pad(self._used.gradient, (0, 0, 0, 1))
        for tile, gradient in tiles:
            yield tile, gradient if by_slot is None else gradient + by_slot[self._slots.tensors[0][tile]]

    def add_rows(self, used: WorkingSet) -> PlanRows:
        assert isinstance(used, _TorchSet)
        self._used = used
        return lambda plan, positions: self._slots.plan(plan, places_of(positions, self.shape[0]))

    def record_gradient(self, gradient: Tensor, blocks: list[slice]) -> None:
        def write() -> None:
            while self._written < blocks[-1].stop:
                tile, gradient[tile] = next(self._tiles)
                self._written = tile.stop

        self._ops.tape.call(write)

    def record_update(self, gradient: Tensor | None) -> None:
        def update() -> None:
            parameter, (before, after) = self.parameter, self._ops.decay
            shrink = (after - before).exp()
            for tile, values in self._tiles if gradient is None else [(slice(None), gradient)]:
                value, *moments = (
                    as_matrix(each)[tile] for each in (parameter.value, *parameter.moments.values())
                )
                self._ops.descend(parameter, parameter.decay(value, tile, shrink), values, moments)

        self._ops.tape.call(update)


class _TorchOps(RowOps[_TorchSet, _TorchDense]):
    def __init__(self, shard: Shard, capture: Capture | None) -> None:
        super().__init__(shard, threads=1)
        self.device = shard.output.table.value.device
        self._graphs = Graphs(capture, self.device)
        self._is_captured, self._decay = capture is not None, _Input(self)
        self._factors = {group: _Input(self) for group in shard.groups}

    def padded(self, values: np.ndarray) -> np.ndarray:
        """For a graph, whose shapes are fixed, lengthen a list by repeating it. Repeated rows write alike."""
        return to_common_length(values) if self._is_captured else values

    def new_set(self, total: int, width: int) -> _TorchSet:
        return _TorchSet(total, width)

    def new_message(self, capacity: int) -> _Matrix:
        return _Matrix(self.shard.output.table.value.new_empty(0, 1))

    def tensor(self, matrix: _Matrix, rows: int) -> Tensor:
        if len(matrix.tensor) < rows:  # A message grows as it must, since a GPU has no memory to spare.
            matrix.tensor = pad(matrix.tensor, (0, 0, 0, rows - len(matrix.tensor)))
        return matrix.tensor[:rows]

    def read(self, used: _TorchSet, table: Parameter) -> PlanRows:
        def read(rows: Tensor, places: Tensor) -> None:
            used.values.tensor = gather(table.read(rows, self.decay[0]), places)

        return self._record(read, _held_and_places)

    def update(self, table: Parameter, used: _TorchSet) -> PlanRows:
        return self._record(
            lambda rows, slots: self._update(table, rows, used.gradient[slots]), _held_and_slots
        )

    def serve(self, message: _Matrix, table: Parameter, most: int) -> PlanRequests:
        return self._record(lambda rows, offsets: _write(message, offsets, table.read(rows, self.decay[1])))

    def unpack(self, used: _TorchSet, message: _Matrix) -> PlanRows:
        def unpack(offsets: Tensor, places: Tensor) -> None:
            used.values.tensor = gather(message.tensor[_numbers(offsets, used.width), 0], places)

        return self._record(unpack, _held_and_places)

    def pack_gradients(self, message: _Matrix, used: _TorchSet) -> PlanRows:
        return self._record(
            lambda offsets, slots: _write(message, offsets, used.gradient[slots]), _held_and_slots
        )

    def update_from(self, table: Parameter, message: _Matrix, most: int) -> PlanRequests:
        def update(rows: Tensor, slots: Tensor, offsets: Tensor) -> None:
            gradients = message.tensor[_numbers(offsets, width := table.value.shape[1]), 0]
            self._update(table, rows, gradients.new_zeros(len(rows), width).index_add_(0, slots, gradients))

        return self._record(update, lambda rows, offsets: [*np.unique(rows, return_inverse=True), offsets])

    def _update(self, table: Parameter, rows: Tensor, gradient: Tensor) -> None:
        assert table.marker is not None
        value, whole = table.read(rows, self.decay[1]), table.moments.values()
        moments = [moment.index_select(0, rows) for moment in whole]
        self.descend(table, value, gradient, moments)
        for place, values in zip([table.value, *whole], [value, *moments], strict=True):
            place.index_copy_(0, rows, values)
        table.marker.index_copy_(0, rows, self.decay[1].expand(len(rows)))

    def direct(self, matrices: Sequence[tuple[_TorchDense, Tensor]]) -> None:
        def direct() -> None:
            for table, gradient in matrices:
                correction = self._factors[table.group].tensors[0][1]
                table.rule.direct(gradient, correction, *table.parameter.moments.values())

        self.tape.call(direct)

    def descend(self, parameter: Parameter, value: Tensor, gradient: Tensor, moments: list[Tensor]) -> None:
        """Update some of a parameter's values, which have had their weight decay, and their moments."""
        group = self.shard.group_of(parameter)
        rate, correction = self._factors[group].tensors[0].to(value.dtype)
        if group.rule.sees_rows:
            group.rule.direct(gradient, correction, *moments)
        value.addcmul_(gradient, rate, value=-1)
        if parameter.nonnegative:
            value[..., parameter.decayed].clamp_(min=0)

    @property
    def decay(self) -> Tensor:
        return self._decay.tensors[0]

    def run(self, tape: Tape, plan: Plan, rates: Rates) -> None:
        def replay(tensors: list[Tensor]) -> None:
            rest = iter(tensors)
            for place, values in plan.inputs:
                place.tensors = [next(rest) for _ in values]
            tape.run(1)

        self.plan = plan
        self._decay.plan(
            plan, rates.decay
        )  # These are tensors, since a graph would keep Python numbers fixed.
        for group, values in rates.factors.items():
            self._factors[group].plan(plan, values)
        with denormals_flushed():
            self._graphs.run(replay, [tensor for _, values in plan.inputs for tensor in values])

    def _record(
        self,
        operation: Callable[..., None],
        lists: Callable[..., Sequence[np.ndarray]] = lambda *given: given,
    ) -> Callable[..., None]:
        """Record an operation on the lists of numbers that `lists` makes of the planned ones."""
        planned = _Input(self)
        self.tape.call(lambda: operation(*planned.tensors))
        return lambda plan, *given: planned.plan(plan, *map(self.padded, lists(*given)))


def _held_and_slots(rows: np.ndarray) -> list[np.ndarray]:
    """Return the entries of a list that are not negative, and where they stand in it."""
    return [rows[rows >= 0], np.flatnonzero(rows >= 0)]


def _held_and_places(rows: np.ndarray) -> list[np.ndarray]:
    """Return the same entries, and each slot's place among them."""
    held, slots = _held_and_slots(rows)
    return [held, places_of(slots, len(rows))]


def _numbers(offsets: Tensor, width: int) -> Tensor:
    return offsets[:, None] + torch.arange(width, device=offsets.device)


def _write(message: _Matrix, offsets: Tensor, rows: Tensor) -> None:
    message.tensor[_numbers(offsets, rows.shape[1]), 0] = rows
