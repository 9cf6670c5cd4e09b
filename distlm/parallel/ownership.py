"""Ownership says which worker holds each row of a table. A route carries rows to and from their owners."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distlm.parallel.mesh import Axis, Mesh, Wait


class Ownership(NamedTuple):
    """A table is divided among vocabulary shards, and a shard's rows are dealt in turn to its owners.

    The `shards` all see the same examples, so they share the rows that they hold by a sum. The `owners` see
    different examples, so each asks the others for the rows that it needs. Workers that differ along neither
    axis hold copies.
    """

    total: int
    shard: range
    shards: Axis
    owners: Axis

    @classmethod
    def whole(cls, total: int) -> "Ownership":
        return cls.in_ranges(total, Axis())

    @classmethod
    def in_ranges(cls, total: int, shards: Axis) -> "Ownership":
        return cls(total, shards.share(total), shards, Axis())

    @classmethod
    def dealt(cls, total: int, mesh: Mesh) -> "Ownership":
        """Deal the rows to all workers in turn, so that each gets its share of the frequent words."""
        return cls(total, range(total)[mesh.vocab.rank :: mesh.vocab.size], mesh.vocab, mesh.data)

    @property
    def rows(self) -> range:
        """Return the rows that this worker holds."""
        return self.shard[self.owners.rank :: self.owners.size]

    @property
    def is_whole(self) -> bool:
        return self.shards.size == self.owners.size == 1


def positions_in(held: range, rows: np.ndarray) -> np.ndarray:
    """Return the position of each row in a range, or -1 for a row that is not in it."""
    positions, is_held = rows - held.start, (rows >= held.start) & (rows < held.stop)
    if held.step > 1:
        positions, remainders = np.divmod(positions, held.step)
        is_held &= remainders == 0
    return np.where(is_held, positions, -1)


class Route:
    """A route tells the owners which rows this worker needs, and then carries the rows and their gradients.

    Making one takes two small collectives on `owners.for_indices`. Rows travel grouped by owner.
    """

    def __init__(self, ownership: Ownership, rows: np.ndarray) -> None:
        self._owners, size = ownership.owners, ownership.owners.size
        positions = positions_in(ownership.shard, rows)
        self.places = np.flatnonzero(positions >= 0)
        """These are the places in `rows` of the rows that travel, in the order in which they do."""
        self.requested = positions[self.places]
        """These are the positions, in this worker's part of the table, that all workers asked for."""
        self._wanted = self._served = [len(self.places)]
        if size > 1:
            positions, owners = np.divmod(self.requested, size)
            by_owner, counts = (
                np.argsort(owners.astype(np.int16), kind="stable"),
                np.bincount(owners, None, size),
            )
            exchange, ones = self._owners.for_indices.all_to_all, [1] * size
            self.places, self._wanted = self.places[by_owner], counts.tolist()
            self._served = exchange(ones, torch.from_numpy(counts), ones).tolist()
            self.requested = exchange(
                self._served, torch.from_numpy(positions[by_owner]), self._wanted
            ).numpy()

    def from_owners(self, served: Tensor) -> Tensor:
        """Take a row for each of `requested`, and return one for each of `places`."""
        return self._owners.all_to_all(self._wanted, served, self._served)

    def to_owners(self, gradients: Tensor) -> Tensor:
        """Take a gradient for each of `places`, and return one for each of `requested`."""
        return self._owners.all_to_all(self._served, gradients, self._wanted)

    def start(self, wanted: Tensor, served: Tensor, to_owners: bool) -> Wait:
        """Start either exchange between two buffers, which may be longer than is needed."""
        mine, theirs = (
            (wanted[: len(self.places)], self._wanted),
            (served[: len(self.requested)], self._served),
        )
        return self._owners.start_all_to_all(*(theirs + mine if to_owners else mine + theirs))
