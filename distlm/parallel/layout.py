"""The shape of the mesh, and each worker's share of the rows and of the batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Consecutive ranks form a vocabulary group: rank = data shard * vocab + vocabulary shard."""

    vocab: int = 1
    data: int = 1
    threads: int = 1
    device: str = "cpu"

    @property
    def workers(self) -> int:
        return self.vocab * self.data

    @property
    def cores(self) -> int:
        return self.workers * self.threads

    def __str__(self) -> str:
        threads = f" x {self.threads} threads" if self.threads > 1 else ""
        return f"{self.vocab} vocabulary x {self.data} data shards{threads}"


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges that cover `total`. Their lengths differ by one at most."""
    return range(total * index // parts, total * (index + 1) // parts)


def rank_order(nodes: Sequence[str], vocab: int) -> list[int]:
    """Given each seat's node, the seat for each rank, so that a vocabulary group spans few nodes."""
    free, order = defaultdict(list), list[int]()
    for seat, node in enumerate(nodes):
        free[node].append(seat)
    while len(order) < len(nodes):
        wanted = vocab - len(order) % vocab
        enough = [seats for seats in free.values() if len(seats) >= wanted]
        seats = min(enough, key=len) if enough else max(free.values(), key=len)
        order += seats[:wanted]
        del seats[:wanted]
    return order
