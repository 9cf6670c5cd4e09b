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
    """A route carries some rows from their owners, or their gradients back. Rows travel grouped by owner."""

    owners: Axis
    places: np.ndarray
    """These are the places, in this worker's list, of the rows that travel, in the order in which they do."""
    requested: np.ndarray
    """These are the positions, in this worker's part of the table, that all the workers asked for."""
    wanted: list[int]
    """This worker wants so many rows of each owner."""
    served: list[int]
    """Each worker wants so many rows of this one."""

    def start(self, wanted: Tensor, served: Tensor, to_owners: bool) -> Wait:
        """Start either exchange between a row for each of `places` and a row for each of `requested`."""
        mine, theirs = (wanted, self.wanted), (served, self.served)
        return self.owners.start_all_to_all(*(theirs + mine if to_owners else mine + theirs))


def routes(owners: Axis, lists: Sequence[np.ndarray]) -> list[Route]:
    """Tell the owners which rows this worker needs, and return a route for each list.

    A list holds positions within an `Ownership.shard`, of which the negative ones are left out. All the lists
    together take two small collectives on `owners.for_indices`.
    """
    places = [np.flatnonzero(each >= 0) for each in lists]
    asked = [each[held] for each, held in zip(lists, places, strict=True)]
    if owners.size == 1:
        return [
            Route(owners, *pair, [len(pair[0])], [len(pair[0])]) for pair in zip(places, asked, strict=True)
        ]

    wanted, pieces = np.zeros((owners.size, len(lists)), np.int64), []
    for number, each in enumerate(asked):
        positions, owner = np.divmod(each, owners.size)
        by_owner = np.argsort(owner.astype(np.int16), kind="stable")
        places[number], wanted[:, number] = places[number][by_owner], np.bincount(owner, None, owners.size)
        pieces.append(np.split(positions[by_owner], wanted[:-1, number].cumsum()))
    sent = np.concatenate([piece for of_owner in zip(*pieces, strict=True) for piece in of_owner])

    exchange, ones = owners.for_indices.all_to_all, [1] * owners.size
    served = exchange(ones, torch.from_numpy(wanted), ones).numpy()
    received = exchange(served.sum(1).tolist(), torch.from_numpy(sent), wanted.sum(1).tolist()).numpy()
    requests = np.split(received, served.cumsum()[:-1])
    return [
        Route(
            owners,
            each,
            np.concatenate(requests[at :: len(lists)]),
            wanted[:, at].tolist(),
            served[:, at].tolist(),
        )
        for at, each in enumerate(places)
    ]
