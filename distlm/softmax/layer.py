"""What the trainer asks of an output layer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from distlm.config.schema import SoftmaxConfig
from distlm.model.parameter import Gradients, Parameter
from distlm.parallel.layout import share
from distlm.parallel.mesh import Axis


@dataclass(frozen=True)
class RowOrder:
    """Which output row holds each word, and where the rows may be cut into shards.

    Ids are in order of frequency, so a range of ids would give the first shard nearly every target.
    Stepping through the rows by V over the golden ratio spreads any run of ids evenly over any cut.
    """

    size: int

    @property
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


class OutputLayer(ABC):
    """One shard of the output layer. Its table T has a row (U, W, b) for each of its words.

    `states` is (examples, width), and `targets` is (examples,) in global rows. Every shard on the axis
    gives the same of both, and gets the same result.
    """

    def __init__(self, config: SoftmaxConfig, table: Parameter, axis: Axis) -> None:
        self.config, self.table, self.axis = config, table, axis

    @staticmethod
    def row_order(counts: np.ndarray) -> RowOrder:
        return RowOrder(len(counts))

    @abstractmethod
    def train(
        self, states: Tensor, targets: np.ndarray, weight: float, gradients: Gradients
    ) -> tuple[Tensor, Tensor]:
        """Each example's loss, and the gradient on `states` of `weight` times their sum.

        The gradient on the table goes to `gradients`.
        """

    @abstractmethod
    def log_probs(self, states: Tensor, targets: np.ndarray) -> Tensor:
        """Each target's exactly normalised log probability, in nats. It changes nothing."""
