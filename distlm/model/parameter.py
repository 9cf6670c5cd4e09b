"""A parameter is a worker's rows of a weight. Layers get theirs from a source of weights."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distlm.model.devices import to_device
from distlm.model.rows import gather
from distlm.parallel.ownership import Ownership, find_route, positions_in

ALL, NONE, ALL_BUT_LAST = slice(None), slice(0), slice(-1)

_DECAY_STEP_IN_EPSILONS = 32


@dataclass(eq=False)
class Parameter:
    """A parameter holds some `rows` of a table. Its methods take positions within `value`.

    A parameter with a `marker` is updated by row, and its weight decay is deferred so that a step need not
    visit every row. The true row is the stored one times exp(applied_decay - marker), which `read` returns.
    """

    name: str
    value: Tensor
    ownership: Ownership
    decayed: slice
    """Weight decay applies to this part of the last dimension, which leaves out biases."""
    tied: bool = False
    """A tied table is the output layer's, and also gives the word features."""
    nonnegative: bool = False
    """If this is set, every update clamps the decayed part at 0."""
    frozen: bool = False
    anchor: Tensor | None = None
    """Weight decay pulls the values towards the anchor, or towards 0 if there is none."""
    marker: Tensor | None = None
    """For each row, this holds `applied_decay` as it was when the row was last written, in float64."""
    log_decay: float = 0.0
    """This is the log of the product of every step's decay factor so far."""
    moments: dict[str, Tensor] = field(default_factory=dict)
    updater: int | None = None
    """If this is set, that data shard alone keeps the moments, and finds the update for every copy."""

    @property
    def rows(self) -> range:
        return self.ownership.rows

    def applied_decay(self, shrink: float = 1.0) -> float:
        """Return the part of `log_decay` that is applied by now, or after one more step with this factor.

        In a long run a step's factor is too close to 1 for the weights' type, and rounding would distort or
        lose it. So decay is applied in whole multiples of an amount that the type holds well.
        """
        least = _DECAY_STEP_IN_EPSILONS * torch.finfo(self.value.dtype).eps
        return round((self.log_decay + math.log(shrink)) / least) * least

    def update_by_row(self) -> "Parameter":
        self.marker = torch.zeros(len(self.rows), dtype=torch.float64, device=self.value.device)
        return self

    def keep_nonnegative(self) -> None:
        self.nonnegative = True
        self.value[..., self.decayed].abs_()

    def freeze(self) -> None:
        self.frozen, self.marker = True, None

    def read(self, index: Tensor | slice, log_decay: Tensor | None = None) -> Tensor:
        """Return some rows with their deferred decay applied, and leave the stored values unchanged.

        A step that may be replayed passes `applied_decay()` as `log_decay`, on the device.
        """
        rows = self.value[index] if isinstance(index, slice) else self.value.index_select(0, index)
        if self.marker is None:
            return rows
        rows = rows.clone() if isinstance(index, slice) else rows
        deferred = ((self.applied_decay() if log_decay is None else log_decay) - self.marker[index]).exp_()
        return self.decay(rows, index, deferred.to(rows.dtype)[:, None])

    def fetch(self, rows: np.ndarray) -> Tensor:
        """Read global rows, with zeros for negative ones. All workers that share the table must call this."""
        owners, device = self.ownership.owners, self.value.device
        if self.ownership.is_whole and rows.min(initial=0) >= 0:
            return self.read(to_device(rows, device))
        route = find_route(owners, [positions_in(self.ownership.shard, rows)], [1])  # It counts whole rows.
        found = owners.all_to_all(
            route.wanted, self.read(to_device(route.requests[0][0], device)), route.served
        )
        return self.ownership.shards.sum(gather(found, to_device(route.offsets[0], device)))

    def decay(self, rows: Tensor, index: Tensor | slice, factor: Tensor | float) -> Tensor:
        """Apply weight decay in place to `rows`, which are the values at `index`."""
        decayed = rows[..., self.decayed].mul_(factor)
        if self.anchor is not None:
            decayed += self.anchor[index][..., self.decayed] * (1 - factor)
        return rows


class NewTable(Protocol):
    def __call__(
        self, name: str, ownership: Ownership, width: int, biases: np.ndarray | None = None
    ) -> Parameter:
        """Make this worker's rows of a table. Given their initial `biases`, it has a column for those too."""


class WeightSource(Protocol):
    """A weight source gives a network its values: from a seed in training, and from storage in scoring."""

    seed: int
    device: str
    dtype: torch.dtype

    @property
    def table(self) -> NewTable: ...

    def adopt(self, name: str, weight: torch.nn.Parameter) -> Parameter:
        """Fill a module's weight, and return a parameter that shares its memory."""
