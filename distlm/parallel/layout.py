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


@dataclass(frozen=True)
class Hardware:
    nodes: int
    cores: int
    """On each node."""
    link_gbps: float = 10.0

    def slots(self, threads: int) -> int:
        """How many workers of that many threads it holds."""
        return self.nodes * (self.cores // threads)


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges that cover `total`. Their lengths differ by one at most."""
    return range(total * index // parts, total * (index + 1) // parts)


def rank_order(nodes: Sequence[str], vocab: int) -> list[int]:
    """Given each slot's node, the slot for each rank, so that a vocabulary group spans few nodes."""
    free, order = defaultdict(list), list[int]()
    for slot, node in enumerate(nodes):
        free[node].append(slot)
    while len(order) < len(nodes):
        wanted = vocab - len(order) % vocab
        enough = [slots for slots in free.values() if len(slots) >= wanted]
        slots = min(enough, key=len) if enough else max(free.values(), key=len)
        order += slots[:wanted]
        del slots[:wanted]
    return order
