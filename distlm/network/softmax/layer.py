"""What the trainer asks of an output layer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from distlm.config.schema import SoftmaxConfig, TrainConfig
from distlm.corpus.vocabulary import log_unigram
from distlm.network.devices import to_device
from distlm.network.parameter import Gradients, NewTable, Parameter
from distlm.network.products import PRODUCTS
from distlm.parallel.layout import share
from distlm.parallel.mesh import Axis
from distlm.randomness import Key

LOG2_E = math.log2(math.e)
"""Logits are kept in base 2, as `exp2` is much faster than `exp`."""

PASS_COST = 60
"""One pass over an activation costs about as much as this many weights of a matrix product."""


@dataclass(frozen=True)
class RowOrder:
    """Which output row holds each word, and where the rows may be cut into shards.

    Ids are in order of frequency, so a range of ids would give the first shard nearly every target.
    Stepping through the rows by V over the golden ratio spreads any run of ids evenly over any cut.
    """

    size: int

    @property
    def most_shards(self) -> int:
        return self.size

    @cached_property
    def _stride(self) -> int:
        stride = round(self.size * (math.sqrt(5) - 1) / 2)
        while math.gcd(stride, self.size) != 1:
            stride += 1
        return stride

    def rows_of(self, words: np.ndarray) -> np.ndarray:
        return words * self._stride % self.size

    def words_of(self, rows: range) -> np.ndarray:
        return np.arange(rows.start, rows.stop) * pow(self._stride, -1, self.size) % self.size

    def shard(self, shards: int, index: int) -> range:
        return share(self.size, shards, index)


class Targets(NamedTuple):
    """What a training step is to predict."""

    rows: np.ndarray
    """The global batch's targets, as global rows."""
    mine: slice
    """The examples that this data shard has states for."""
    weight: float
    """What each example's loss is multiplied by in the gradient."""
    key: Key
    """For anything random: the same on every worker, and new at each step."""


class Workload(NamedTuple):
    """What a step asks of an output layer over all its shards, counted in rows, for the cost model."""

    dense: int
    """The rows that every example multiplies and every step updates."""
    by_row: int = 0
    """The rows that are updated only when a batch touches them."""
    touched: float = 0.0
    """How many of those a batch touches on average."""
    each: float = 0.0
    """One example's work on those, as the equivalent number of rows in a product."""
    repeated: float = 0.0
    """The same measure of the work that every shard repeats."""
    messages: tuple[int, int] = 1, 2
    """The number of collectives, and of the states that an example puts into them."""


class OutputLayer(ABC):
    """One shard of the output layer. Its table T has a row (U, W, b) for each of its words.

    Every shard on the axis is given the same states, (examples, width), and gets the same result.
    """

    Order: ClassVar[type[RowOrder]] = RowOrder
    growth: ClassVar[float] = 1
    """A step's work grows as this power of V."""

    def __init__(self, config: SoftmaxConfig, table: Parameter, axis: Axis, counts: np.ndarray) -> None:
        """`counts` has every word's training count, by id."""
        self.config, self.table, self.axis = config, table, axis
        self.order, self.parameters = self.Order(len(counts)), [table]
        self.product = PRODUCTS[config.precision]

    @classmethod
    def of(
        cls, config: SoftmaxConfig, new_table: NewTable, width: int, axis: Axis, counts: np.ndarray
    ) -> Self:
        """For states of `width` numbers. Untrained, it is about the unigram."""
        return cls(config, cls._word_table(new_table, width, axis, counts), axis, counts)

    @classmethod
    def workload(cls, config: TrainConfig, counts: np.ndarray) -> Workload:
        return Workload(len(counts))

    @classmethod
    def _word_table(cls, new_table: NewTable, width: int, axis: Axis, counts: np.ndarray) -> Parameter:
        order = cls.Order(len(counts))
        rows = order.shard(axis.size, axis.rank)
        return new_table("output", rows, order.size, width, log_unigram(counts)[order.words_of(rows)])

    @abstractmethod
    def train(self, states: Tensor, targets: Targets, gradients: Gradients) -> tuple[Tensor, Tensor]:
        """Each example's loss, and the gradient on `states`. The one on the table goes to `gradients`.

        The gradients include those of the penalty on the normaliser, and the losses leave it out.
        """

    def logits(self, states: Tensor, rows: np.ndarray, which: np.ndarray | None = None) -> Tensor:
        """Of each global row, in nats, for the state at its place or at `which`. One collective."""
        found = self._target_rows(rows)
        states = states if which is None else states.index_select(0, self._index(which))
        return self.axis.sum((found[:, :-1] * states).sum(1).add_(found[:, -1]))

    @abstractmethod
    def log_normalisers(self, states: Tensor) -> Tensor:
        """The log of the sum of exp(logit) over all rows."""

    def log_probs(self, states: Tensor, rows: np.ndarray) -> Tensor:
        """Exactly normalised. It changes nothing."""
        return self.logits(states, rows) - self.log_normalisers(states)

    def distributions(self, states: Tensor) -> Tensor:
        """Probabilities by row: (examples, V). For a stored network on an axis of one."""
        return self.product(pad(states, (0, 1), value=1.0), self.table.value.T).softmax(1)

    def vectors(self) -> Tensor:
        """By row, without the biases. For a stored network on an axis of one."""
        return self.table.value[:, :-1]

    def _pull(self, log2_sum: Tensor) -> Tensor:
        """The gradient on log s of an example's log s + penalty * (log s)^2."""
        return 1 + log2_sum * (2 * self.config.normalizer_penalty / LOG2_E)

    def _target_rows(self, rows: np.ndarray) -> Tensor:
        """T[target] where this shard owns the target, and 0 elsewhere: (B, D)."""
        owned = self.table.held(rows)
        found = self.table.read(self._index(rows[owned] - self.table.rows.start))
        if len(owned) == len(rows):
            return found
        return found.new_zeros(len(rows), found.shape[1]).index_copy_(0, self._index(owned), found)

    def _index(self, positions: np.ndarray) -> Tensor:
        return to_device(positions, self.table.value.device)
