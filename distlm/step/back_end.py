"""A back end supplies what differs between kernels and torch: the examples, and a few row operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from distlm import randomness
from distlm.data.examples import Examples
from distlm.kernels.rows import number_distinct
from distlm.kernels.tape import Tape
from distlm.model.parameter import Parameter
from distlm.parallel.ownership import Route
from distlm.step.rules import Group
from distlm.step.shard import Shard

Matrix = Any
"""This is a back end's place for a matrix whose number of rows changes from step to step."""


class Plan:
    """A plan is all that differs from one step to the next, but for the rates.

    It is made while the previous step runs, so it holds its arrays until the back end loads them.
    """

    def __init__(self, seed: int, step: int, first: int, size: int) -> None:
        self.key = seed, step
        self.first, self.size = first, size
        """This worker has `size` of the step's examples, from number `first` on."""
        self.routes: dict[object, tuple[Route, Route]] = {}
        self.counts: dict[WorkingSet, int] = {}
        self.inputs: list[tuple[Any, Any]] = []
        """Each is a place that the tape reads, and the values for it."""

    def dropout_key(self, name: str) -> randomness.Key:
        seed, step = self.key
        return seed, "dropout", step, name


PlanRows = Callable[[Plan, np.ndarray], None]
"""Through this, each plan gives an operation that has been recorded its list of rows."""


class Use(Protocol):
    """A use is one list of a working set's rows. Each entry gets a slot, or -1 if its row is negative."""

    def plan(self, plan: Plan, rows: np.ndarray) -> Any: ...


class WorkingSet(ABC):
    """A working set is a compact matrix of the distinct rows that a step uses, in order of first use.

    Layers read it by slot, which is a row's place in it. Their gradients are then summed by slot too.
    `rows`, `count` and `used_by` describe the step that is being planned.
    """

    def __init__(self, total: int, width: int) -> None:
        self.total, self.width = total, width
        self._seen, self._rows, self._count = (np.zeros(size, np.int64) for size in (total, total, 1))
        self._uses: list[tuple[np.ndarray, np.ndarray | None]] = []

    @property
    @abstractmethod
    def values(self) -> Matrix: ...

    @abstractmethod
    def new_use(self, gradients: Matrix) -> Use:
        """Declare a use whose entries' gradients are the rows of a matrix."""

    @property
    def capacity(self) -> int:
        return self.total

    @property
    def count(self) -> int:
        return int(self._count[0])

    @property
    def rows(self) -> np.ndarray:
        return self._rows[: self.count].copy()

    def clear(self) -> None:
        self._seen[self.rows], self._count[0], self._uses = 0, 0, []

    def slots_of(self, rows: np.ndarray, wave_edges: np.ndarray | None = None) -> np.ndarray:
        """Add an array of rows, which `wave_edges` divide among the waves. Otherwise every wave uses all."""
        slots = np.empty(rows.size, np.int64)
        number_distinct(slots, self._rows, self._count, rows.ravel(), self._seen)
        self._uses.append((slots, wave_edges))
        return slots.reshape(rows.shape)

    def used_by(self, wave: int) -> np.ndarray:
        """Return whether a wave uses each slot."""
        is_used = np.zeros(self.count + 1, bool)  # The last place takes the slot -1.
        for slots, edges in self._uses:
            is_used[slots if edges is None else slots[edges[:-1][wave] : edges[1:][wave]]] = True
        return is_used[:-1]


class DenseTable(ABC):
    """A dense table gets a gradient on every row at every step, and each data shard holds a copy of it."""

    blocks: list[slice]
    """The gradient can be written in these blocks of rows."""

    def __init__(self, parameter: Parameter, group: Group) -> None:
        self.parameter, self.group, self.rule = parameter, group, group.rule
        self.shape, self.size = as_matrix(parameter.value).shape, parameter.value.numel()

    @abstractmethod
    def add_rows(self, used: WorkingSet) -> PlanRows:
        """Include the gradients on a working set, whose rows are at the planned positions."""

    @abstractmethod
    def record_gradient(self, gradient: Tensor, blocks: list[slice]) -> None:
        """Record the writing of the gradient's next few blocks."""

    @abstractmethod
    def record_update(self, gradient: Tensor | None) -> None:
        """Record the update. If the gradient has not been written, do that a block at a time."""


Set = TypeVar("Set", bound=WorkingSet)
Dense = TypeVar("Dense", bound=DenseTable)


class RowOps(ABC, Generic[Set, Dense]):
    """Each operation goes on the tape, and works on the list that its planner is given.

    In any list, a negative number stands for no row. It reads as zeros, and is never written.
    """

    def __init__(self, shard: Shard, threads: int) -> None:
        self.shard, self.threads, self.tape = shard, threads, Tape()
        self.working_sets: dict[Parameter, Set] = {}
        self.dense_tables: dict[Parameter, Dense] = {}

    def working_set(self, table: Parameter) -> Set:
        """Layers that share a table share its working set, so that each row is updated once."""
        if table not in self.working_sets:
            self.working_sets[table] = self.new_set(table.ownership.total, table.value.shape[1])
        return self.working_sets[table]

    @abstractmethod
    def new_set(self, total: int, width: int) -> Set: ...

    @abstractmethod
    def new_matrix(self, capacity: int, width: int) -> Matrix: ...

    @abstractmethod
    def tensor(self, matrix: Matrix, rows: int) -> Tensor:
        """While a step runs, return a matrix of so many rows, for a collective to read or to fill."""

    @abstractmethod
    def read(self, out: Matrix, table: Parameter) -> PlanRows:
        """Copy the rows at the planned positions of a table, with the weight decay that they are owed."""

    @abstractmethod
    def gather(self, out: Matrix, source: Matrix, add: bool) -> PlanRows:
        """Copy or add the planned rows of a matrix."""

    @abstractmethod
    def sum(self, out: Matrix, used: Set) -> PlanRows:
        """Sum the gradients on the planned slots, over all the uses of a working set."""

    @abstractmethod
    def update(self, table: Parameter, used: Set) -> PlanRows:
        """Sum the gradients on every slot, and update the rows at the planned positions of a table."""

    @abstractmethod
    def run(self, plan: Plan, decay: np.ndarray, factors: dict[Group, np.ndarray]) -> None:
        """Replay the tape. `decay` is `Parameter.applied_decay` before the step and after it."""


class BackEnd(Protocol):
    """On being made, a back end asks its `ops` for the working sets and dense tables that it needs."""

    @property
    def ops(self) -> RowOps[Any, Any]: ...

    waves: int

    def plan(self, plan: Plan, examples: Examples) -> None:
        """Plan the examples phase, and give every working set its rows."""

    def record_preparation(self) -> None:
        """Record any work that needs no rows, and so can be done while they travel."""

    def record_wave(self, wave: int) -> None:
        """Record the way of a wave's examples through the network and back, after all earlier tasks."""

    def loss(self, plan: Plan) -> Tensor:
        """Return the summed loss of the step that has just run."""


def as_matrix(tensor: Tensor) -> Tensor:
    """View a weight as a matrix, in which a vector of biases is one row."""
    return torch.atleast_2d(tensor.detach()).flatten(1)


def places_of(slots: np.ndarray, count: int) -> np.ndarray:
    """Return the place of each of `count` slots in a list of some of them, or -1."""
    places = np.full(count + 1, -1)  # The last place takes the slot -1.
    places[slots] = np.arange(len(slots))
    return places[:-1]
