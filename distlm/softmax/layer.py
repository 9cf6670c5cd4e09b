"""What the trainer asks of an output layer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distlm.config.schema import SoftmaxConfig
from distlm.model.devices import to_device
from distlm.model.parameter import Gradients, Parameter
from distlm.model.products import PRODUCTS
from distlm.parallel.layout import share
from distlm.parallel.mesh import Axis
from distlm.randomness import Key

LOG2_E = math.log2(math.e)
"""Logits are kept in base 2, as `exp2` is much faster than `exp`."""


@dataclass(frozen=True)
class RowOrder:
    """Which output row holds each word, and where the rows may be cut into shards.

    Ids are in order of frequency, so a range of ids would give the first shard nearly every target.
    Stepping through the rows by V over the golden ratio spreads any run of ids evenly over any cut.
    """

    size: int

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


class OutputLayer(ABC):
    """One shard of the output layer. Its table T has a row (U, W, b) for each of its words.

    Every shard on the axis is given the same states, (examples, width), and gets the same result.
    """

    def __init__(self, config: SoftmaxConfig, table: Parameter, axis: Axis, counts: np.ndarray) -> None:
        """`counts` has every word's training count, by id."""
        self.config, self.table, self.axis = config, table, axis
        self.product = PRODUCTS[config.precision]

    @staticmethod
    def row_order(counts: np.ndarray) -> RowOrder:
        return RowOrder(len(counts))

    @abstractmethod
    def train(self, states: Tensor, targets: Targets, gradients: Gradients) -> tuple[Tensor, Tensor]:
        """Each example's loss, and the gradient on `states`. The one on the table goes to `gradients`.

        The gradients include those of the penalty on the normaliser, and the losses leave it out.
        """

    @abstractmethod
    def logits(self, states: Tensor, rows: np.ndarray) -> Tensor:
        """Of each state's global row, in nats."""

    @abstractmethod
    def log_normalisers(self, states: Tensor) -> Tensor:
        """The log of the sum of exp(logit) over all rows."""

    def log_probs(self, states: Tensor, rows: np.ndarray) -> Tensor:
        """Exactly normalised. It changes nothing."""
        return self.logits(states, rows) - self.log_normalisers(states)

    def _pull(self, log2_sum: Tensor) -> Tensor:
        """The gradient on log s of an example's log s + penalty * (log s)^2."""
        return 1 + log2_sum * (2 * self.config.normaliser_penalty / LOG2_E)

    def _owned(self, rows: np.ndarray) -> np.ndarray:
        """Where in `rows` this shard's own are."""
        return np.flatnonzero((rows >= self.table.rows.start) & (rows < self.table.rows.stop))

    def _index(self, positions: np.ndarray) -> Tensor:
        return to_device(positions, self.table.value.device)
