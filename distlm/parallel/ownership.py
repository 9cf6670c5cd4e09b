"""Ownership says which worker holds each row of a table. A route carries rows to and from their owners."""

from collections.abc import Sequence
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


class Route(NamedTuple):
    """A route carries rows of several tables from their owners, or their gradients back.

    The rows lie in one vector, by peer and then by table, so that each peer gets a single message.
    """

    owners: Axis
    offsets: list[np.ndarray]
    """For each table, these say where the rows of this worker's list begin in the vector that it wants."""
    requests: list[tuple[np.ndarray, np.ndarray]]
    """For each table, these are the positions that were asked of this owner, and their offsets as served."""
    wanted: list[int]
    """This worker wants so many numbers of each owner."""
    served: list[int]
    """Each worker wants so many numbers of this one."""

    def start(self, wanted: Tensor, served: Tensor, to_owners: bool) -> Wait:
        mine, theirs = (wanted, self.wanted), (served, self.served)
        return self.owners.start_all_to_all(*(theirs + mine if to_owners else mine + theirs))


def find_route(owners: Axis, lists: Sequence[np.ndarray], widths: Sequence[int]) -> Route:
    """Tell the owners which rows of each table this worker needs, in two collectives on `for_indices`.

    A list holds positions within an `Ownership.shard`. A negative one is left out, and gets the offset -1.
    """
    tables, rows = np.repeat(np.arange(len(lists)), list(map(len, lists))), np.concatenate(lists)
    positions, owner = np.divmod(rows, owners.size)
    owner[rows < 0] = -1
    order = np.argsort(owner.astype(np.int16), kind="stable")[np.count_nonzero(rows < 0) :]
    wanted = np.bincount((owner * len(lists) + tables)[order], None, owners.size * len(lists))
    wanted = wanted.reshape(owners.size, len(lists))

    exchange, ones = owners.for_indices.all_to_all, [1] * owners.size
    served = exchange(ones, torch.from_numpy(wanted), ones).numpy()
    asked = exchange(
        served.sum(1).tolist(), torch.from_numpy(positions[order]), wanted.sum(1).tolist()
    ).numpy()

    def offsets_of(tables: np.ndarray) -> np.ndarray:
        return np.cumsum(sizes := np.take(widths, tables)) - sizes

    offsets = np.full(len(rows), -1)
    offsets[order] = offsets_of(tables[order])
    asked_tables = np.repeat(np.tile(np.arange(len(lists)), owners.size), served.ravel())
    asked_offsets, masks = offsets_of(asked_tables), (asked_tables == table for table in range(len(lists)))
    return Route(
        owners,
        [offsets[tables == table] for table in range(len(lists))],
        [(asked[mask], asked_offsets[mask]) for mask in masks],
        (wanted @ widths).tolist(),
        (served @ widths).tolist(),
    )
