"""A worker's rows of a weight, and the seam through which layers hand back their gradients."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

ALL, NONE, ALL_BUT_LAST = slice(None), slice(0), slice(-1)


@dataclass(eq=False)
class Parameter:
    """Rows `rows` of a table of `total_rows`. Methods take positions within `value`.

    A parameter with a `marker` is updated by row. Its weight decay is owed rather than applied: the true
    row is the stored one times exp(log_decay - marker), and `read` makes that up.
    """

    name: str
    value: Tensor
    rows: range
    total_rows: int
    decayed: slice
    """The part of the last dimension that weight decay applies to, which leaves out biases."""
    tied: bool = False
    """More than one layer reads it, so no gradient on it is whole before the step ends."""
    nonnegative: bool = False
    """An update stops its decayed part at 0."""
    frozen: bool = False
    anchor: Tensor | None = None
    """What weight decay draws the values towards, if not 0."""
    marker: Tensor | None = None
    """(rows,) float64: `log_decay` when each row was last written."""
    log_decay: float = 0.0
    """The log of the product of every step's decay factor so far."""
    moments: dict[str, Tensor] = field(default_factory=dict)

    def update_by_row(self) -> "Parameter":
        self.marker = torch.zeros(len(self.rows), dtype=torch.float64, device=self.value.device)
        return self

    def keep_nonnegative(self) -> None:
        self.nonnegative = True
        self.value[..., self.decayed].abs_()

    def freeze(self) -> None:
        self.frozen, self.marker = True, None

    def held(self, rows: np.ndarray) -> np.ndarray:
        """Where among some global rows this worker's own are."""
        return np.flatnonzero((rows >= self.rows.start) & (rows < self.rows.stop))

    def read(self, index: Tensor | slice) -> Tensor:
        """The true values of some rows. It changes nothing."""
        rows = self.value[index] if isinstance(index, slice) else self.value.index_select(0, index)
        if self.marker is None:
            return rows
        rows = rows.clone() if isinstance(index, slice) else rows
        owed = (self.log_decay - self.marker[index]).exp_()
        return self.decay(rows, index, owed.to(rows.dtype)[:, None])

    def decay(self, rows: Tensor, index: Tensor | slice, factor: Tensor | float) -> Tensor:
        """In place, of the values at `index`."""
        decayed = rows[..., self.decayed].mul_(factor)
        if self.anchor is not None:
            decayed += self.anchor[index][..., self.decayed] * (1 - factor)
        return rows


class NewTable(Protocol):
    def __call__(
        self, name: str, rows: range, total: int, width: int, biases: np.ndarray | None = None
    ) -> Parameter:
        """Make `rows` of a table. Given the initial `biases`, it has one more column, which holds them."""


class WeightSource(Protocol):
    """Gives a network its values: from a seed in training, and from storage in scoring."""

    seed: int
    device: str
    dtype: torch.dtype

    @property
    def table(self) -> NewTable: ...

    def adopt(self, name: str, weight: torch.nn.Parameter) -> Parameter:
        """Fill a module's weight, and return a parameter that shares its memory."""


class Gradients(Protocol):
    """Takes one data shard's share of the gradient of the batch's loss."""

    def add_block(self, parameter: Parameter, block: slice, gradient: Tensor) -> None:
        """The gradient on consecutive rows. They may be updated at once, so don't read them afterwards."""

    def add_rows(self, parameter: Parameter, index: np.ndarray, gradient: Tensor) -> None:
        """The gradient on the distinct rows that the global batch touched: the same on every data shard."""
