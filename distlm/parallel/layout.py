"""The shape of the mesh, and each worker's share of the rows and of the batch."""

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
        return f"{self.vocab} vocabulary x {self.data} data shards"


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges that cover `total`. Their lengths differ by one at most."""
    return range(total * index // parts, total * (index + 1) // parts)
