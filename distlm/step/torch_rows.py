"""These are the torch back end's row operations and updates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.kernels.tape import Tape
from distlm.model.devices import computing_in, denormals_flushed, staged
from distlm.model.parameter import Parameter
from distlm.model.rows import gather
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
from distlm.step.graphs import Capture, Graphs
from distlm.step.shard import Shard


class Input:
    """Each plan gives an input some arrays, which are its `tensors` on the device while that step runs."""

    def __init__(self, ops: "TorchRowOps") -> None:
        self._device = ops.device
        self.tensors: list[Tensor] = []
        self.on_host: list[Tensor] = []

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
        self.values = _Matrix(torch.empty(0, width))


class TorchDense(DenseTable):
    def __init__(self, parameter: Parameter, ops: "TorchRowOps") -> None:
        super().__init__(parameter, ops.shard.group_of(parameter))
        self._ops, self._slots = ops, Input(ops)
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


class TorchRowOps(RowOps[_TorchSet, TorchDense]):
    def __init__(self, shard: Shard, capture: Capture | None) -> None:
        super().__init__(shard, threads=1)
        self.device = shard.output.table.value.device
        self._graphs = Graphs(capture, self.device)
        self._is_captured, self._decay = capture is not None, Input(self)
        self._factors = {group: Input(self) for group in shard.groups}

    def _padded(self, values: np.ndarray) -> np.ndarray:
        """Lengthen a list by up to an eighth, so that a few graphs serve every step.

        The list is repeated, since repeated rows write alike, and one row repeated often would be slow.
        """
        unit = 2 ** max(len(values).bit_length() - 4, 3) if self._is_captured else 1
        return np.resize(values, -(-len(values) // unit) * unit)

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
        return self._record_writing(message, lambda rows: table.read(rows, self.decay[1]))

    def unpack(self, used: _TorchSet, message: _Matrix) -> PlanRows:
        def unpack(offsets: Tensor, places: Tensor) -> None:
            used.values.tensor = gather(_rows_at(message, offsets, used.width), places)

        return self._record(unpack, _held_and_places)

    def pack_gradients(self, message: _Matrix, used: _TorchSet) -> PlanRows:
        planner = self._record_writing(message, lambda slots: used.gradient[slots])

        def plan_in_order(plan: Plan, offsets: np.ndarray) -> None:
            slots = np.argsort(offsets, kind="stable")[np.count_nonzero(offsets < 0) :]
            planner(plan, slots, offsets[slots])

        return plan_in_order

    def _record_writing(self, message: _Matrix, rows_of: Callable[[Tensor], Tensor]) -> PlanRequests:
        """A peer's rows lie together in a message, so rising offsets need only one copy for each peer."""

        def write() -> None:
            rows, offsets = rows_of(planned.tensors[0]), planned.on_host[1].numpy()
            firsts = np.flatnonzero(np.diff(offsets, prepend=offsets[:1]) != rows.shape[1]).tolist()
            for first, stop in pairwise([*firsts, len(rows)]):
                message.tensor[offsets[first] :][: rows[first:stop].numel()] = rows[first:stop].view(-1, 1)

        planned = Input(self)
        self.tape.call(write)
        return planned.plan

    def update_from(self, table: Parameter, message: _Matrix, most: int) -> PlanRequests:
        def update(rows: Tensor, slots: Tensor, offsets: Tensor) -> None:
            gradients = _rows_at(message, offsets, width := table.value.shape[1])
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

    def direct(self, matrices: Sequence[tuple[TorchDense, Tensor]]) -> None:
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
                place.tensors, place.on_host = [next(rest) for _ in values], values
            tape.run(1)

        self.plan = plan
        self._decay.plan(plan, rates.decay)  # A graph would keep Python numbers fixed.
        for group, values in rates.factors.items():
            self._factors[group].plan(plan, values)
        with denormals_flushed(), computing_in(self.shard.config.softmax.precision, self.device):
            self._graphs.run(replay, [tensor for _, values in plan.inputs for tensor in values])

    def _record(
        self,
        operation: Callable[..., None],
        lists: Callable[..., Sequence[np.ndarray]] = lambda *given: given,
    ) -> Callable[..., None]:
        """Record an operation on the lists of numbers that `lists` makes of the planned ones."""
        planned = Input(self)
        self.tape.call(lambda: operation(*planned.tensors))
        return lambda plan, *given: planned.plan(plan, *map(self._padded, lists(*given)))


def _held_and_slots(rows: np.ndarray) -> list[np.ndarray]:
    """Return the entries of a list that are not negative, and where they stand in it."""
    return [rows[rows >= 0], np.flatnonzero(rows >= 0)]


def _held_and_places(rows: np.ndarray) -> list[np.ndarray]:
    """Return the same entries, and each slot's place among them."""
    held, slots = _held_and_slots(rows)
    return [held, places_of(slots, len(rows))]


def _rows_at(message: _Matrix, offsets: Tensor, width: int) -> Tensor:
    return message.tensor.as_strided((max(len(message.tensor) - width + 1, 0), width), (1, 1))[offsets]
