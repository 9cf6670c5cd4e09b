"""This module defines the interface between the trainer and an output layer."""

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
    """A row order says which output row holds each word, and where the rows may be cut into shards.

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
    """The targets say what a training step is to predict."""

    rows: np.ndarray
    """These are the targets of the whole batch, as global rows."""
    mine: slice
    """This data shard has the states of this slice of the examples."""
    weight: float
    """Each example's loss is multiplied by this in the gradient."""
    key: Key
    """This seeds any random draw. It is the same on every worker, and new at each step."""


class Workload(NamedTuple):
    """A workload tells the cost model how many rows an output layer uses in a step, over all its shards."""

    dense: int
    """Every example multiplies this many rows, and every step updates them."""
    by_row: int = 0
    """This many rows are updated only when a batch touches them."""
    touched: float = 0.0
    """A batch touches this many of the `by_row` rows on average."""
    each: float = 0.0
    """One example's work on the touched rows costs as much as this many rows of a matrix product."""
    repeated: float = 0.0
    """Every shard repeats this much work for an example, in the same unit as `each`."""
    messages: tuple[int, int] = 1, 2
    """A step runs this many collectives, and an example puts this many states into them."""


class OutputLayer(ABC):
    """An instance is one shard of the output layer. Its table T has a row (U, W, b) for each of its words.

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
        """Build a layer for states of `width` numbers. Untrained, it predicts roughly the unigram."""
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
        """Return each example's loss and the gradient on `states`. Pass the table's to `gradients`.

        The gradients include those of the penalty on the normaliser, and the losses leave it out.
        """

    def logits(self, states: Tensor, rows: np.ndarray, which: np.ndarray | None = None) -> Tensor:
        """Return the logit of each global row i, in nats, for state i or `which[i]`, with one collective."""
        found = self._target_rows(rows)
        states = states if which is None else states.index_select(0, self._index(which))
        return self.axis.sum((found[:, :-1] * states).sum(1).add_(found[:, -1]))

    @abstractmethod
    def log_normalisers(self, states: Tensor) -> Tensor:
        """Return the log of the sum of exp(logit) over all rows, for each state."""

    def log_probs(self, states: Tensor, rows: np.ndarray) -> Tensor:
        """Return exactly normalised log probabilities, without changing the layer."""
        return self.logits(states, rows) - self.log_normalisers(states)

    def distributions(self, states: Tensor) -> Tensor:
        """Return probabilities by row, (examples, V). The network must be stored and unsharded."""
        return self.product(pad(states, (0, 1), value=1.0), self.table.value.T).softmax(1)

    def vectors(self) -> Tensor:
        """Return the rows without their biases. The network must be stored and unsharded."""
        return self.table.value[:, :-1]

    def _grad_log_sum(self, log2_sum: Tensor) -> Tensor:
        """Return the derivative of log s + penalty * (log s)^2 with respect to log s."""
        return 1 + log2_sum * (2 * self.config.normalizer_penalty / LOG2_E)

    def _target_rows(self, rows: np.ndarray) -> Tensor:
        """Return T[target] where this shard owns the target and 0 elsewhere, with shape (B, D)."""
        owned = self.table.held(rows)
        found = self.table.read(self._index(rows[owned] - self.table.rows.start))
        if len(owned) == len(rows):
            return found
        return found.new_zeros(len(rows), found.shape[1]).index_copy_(0, self._index(owned), found)

    def _index(self, positions: np.ndarray) -> Tensor:
        return to_device(positions, self.table.value.device)
