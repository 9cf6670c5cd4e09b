"""A back end supplies what differs between kernels and torch: the examples, and a few row operations."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from distlm import randomness
from distlm.data.examples import Examples
from distlm.kernels.rows import number_distinct
from distlm.kernels.scratch import blocks
from distlm.kernels.tape import Tape
from distlm.model.parameter import Parameter
from distlm.step.rules import Group
from distlm.step.shard import Shard

_BLOCK_WEIGHTS = 2**13

Matrix = Any
"""This is a back end's place for a matrix whose number of rows changes from step to step."""


class Plan:
    """A plan is all that differs from one step to the next, but for the rates.

    It is made while the previous step runs, so it holds its arrays until the back end loads them.
    """

    def __init__(self, seed: int = 0, step: int = 0, first: int = 0, size: int = 0) -> None:
        self.key = seed, step
        self.first, self.size = first, size
        """This worker has `size` of the step's examples, from number `first` on."""
        self.journey: Any = None
        """If any rows travel, this is the part of the plan that their `Exchange` keeps."""
        self.counts: dict[WorkingSet, int] = {}
        self.inputs: list[tuple[Any, Any]] = []
        """Each is a place that the tape reads, and the values for it."""

    def dropout_key(self, name: str) -> randomness.Key:
        seed, step = self.key
        return seed, "dropout", step, name


class Rates(NamedTuple):
    decay: np.ndarray
    """This is `Parameter.applied_decay` before the step and after it."""
    factors: dict[Group, np.ndarray]


PlanRows = Callable[[Plan, np.ndarray], None]
"""Through this, each plan gives an operation that has been recorded its list of rows."""
PlanRequests = Callable[[Plan, np.ndarray, np.ndarray], None]
"""This takes positions in a table, and the offset in a message of the row for each."""


class _Numbering(threading.local):
    """Each planning thread numbers the rows of its own step."""

    def __init__(self, total: int) -> None:
        self.seen, self.rows, self.count = (np.zeros(size, np.int64) for size in (total, total, 1))


class WorkingSet:
    """A working set is a compact matrix of the distinct rows that a step uses, in order of first use.

    Layers read it by slot, which is a row's place in it. Their gradients are then summed by slot too.
    `rows` and `count` describe the step that the calling thread is planning.
    """

    values: Matrix

    def __init__(self, total: int, width: int) -> None:
        self.total, self.width, self._own = total, width, _Numbering(total)

    @property
    def capacity(self) -> int:
        return self.total

    @property
    def count(self) -> int:
        return int(self._own.count[0])

    @property
    def rows(self) -> np.ndarray:
        return self._own.rows[: self.count].copy()

    def clear(self) -> None:
        self._own.seen[self.rows], self._own.count[0] = 0, 0

    def slots_of(self, rows: np.ndarray) -> np.ndarray:
        """Add an array of rows. Each gets a slot, or -1 if it is negative."""
        slots = np.empty(rows.size, np.int64)
        number_distinct(slots, self._own.rows, self._own.count, rows.ravel(), self._own.seen)
        return slots.reshape(rows.shape)


class DenseTable(ABC):
    """A dense table gets a gradient on every row at every step, and each data shard holds a copy of it."""

    def __init__(self, parameter: Parameter, group: Group) -> None:
        self.parameter, self.group, self.rule = parameter, group, group.rule
        self.shape, self.size = as_matrix(parameter.value).shape, parameter.value.numel()
        self.blocks = blocks(self.shape[0], max(_BLOCK_WEIGHTS // self.shape[1], 1))
        """The gradient can be written in these blocks of rows."""

    @abstractmethod
    def add_rows(self, used: WorkingSet) -> PlanRows:
        """Include the gradients on a working set, whose rows are at the planned positions."""

    @abstractmethod
    def record_gradient(self, gradient: Tensor, blocks: list[slice]) -> None:
        """Record the writing of the gradient's next few blocks."""

    @abstractmethod
    def record_update(self, gradient: Tensor | None) -> None:
        """Record the update. If the gradient has not been written, do that a block at a time.

        Under a rule that needs whole matrices, `RowOps.direct` has made the gradient a direction by then.
        """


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

    @contextmanager
    def another_tape(self) -> Iterator[Tape]:
        """Record the operations of a `with` block apart, so that they can run with another step's plan."""
        own, self.tape = self.tape, Tape()
        yield self.tape
        self.tape = own

    @abstractmethod
    def new_message(self, capacity: int) -> Matrix:
        """Return a vector that holds rows of any tables, each at a planned offset."""

    @abstractmethod
    def tensor(self, matrix: Matrix, rows: int) -> Tensor:
        """While a step runs, return so many of a matrix's rows or of a message's numbers, to read or fill."""

    @abstractmethod
    def read(self, used: Set, table: Parameter) -> PlanRows:
        """Fill a set from the planned positions of a table, with the weight decay that the rows are owed."""

    @abstractmethod
    def update(self, table: Parameter, used: Set) -> PlanRows:
        """Sum the gradients on every slot, and update the rows at the planned positions of a table."""

    @abstractmethod
    def serve(self, message: Matrix, table: Parameter, most: int) -> PlanRequests:
        """Copy up to `most` rows to a message, with the weight decay that they are owed after the step."""

    @abstractmethod
    def unpack(self, used: Set, message: Matrix) -> PlanRows:
        """Fill a set from the planned offsets of a message."""

    @abstractmethod
    def pack_gradients(self, message: Matrix, used: Set) -> PlanRows:
        """Sum the gradients on every slot, and write the sums at the planned offsets of a message."""

    @abstractmethod
    def update_from(self, table: Parameter, message: Matrix, most: int) -> PlanRequests:
        """Update rows by up to `most` gradients in a message, summing those that share a position."""

    @abstractmethod
    def direct(self, matrices: Sequence[tuple[Dense, Tensor]]) -> None:
        """Overwrite each gradient with its direction, under a rule that needs whole matrices."""

    @abstractmethod
    def run(self, tape: Tape, plan: Plan, rates: Rates) -> None:
        """Replay a tape. One of its calls may run another tape, at the same rates."""


class BackEnd(Protocol):
    """On being made, a back end asks its `ops` for the working sets and dense tables that it needs."""

    @property
    def ops(self) -> RowOps[Any, Any]: ...

    rounds: int
    """The examples are taken in so many parts, between which the step may attend to the rows."""

    def plan(self, plan: Plan, examples: Examples) -> None:
        """Plan the examples phase, and give every working set its rows."""

    def record_preparation(self) -> None:
        """Record any work that needs no rows, and so can be done while they travel."""

    def record_round(self, number: int) -> None:
        """Record the way of a round's examples through the network and back, after all earlier tasks."""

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
