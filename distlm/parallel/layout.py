"""A layout is the shape of the mesh, and decides each worker's share of the rows and of the batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from distlm.machine import Topology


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

    @property
    def shape(self) -> str:
        """Spell the layout as tables and `bench.layouts` do."""
        return f"{self.vocab}x{self.data}x{self.threads}"

    def __str__(self) -> str:
        threads = f" x {self.threads} threads" if self.threads > 1 else ""
        return f"{self.vocab} vocabulary x {self.data} data shards{threads}"


@dataclass(frozen=True)
class Hardware:
    nodes: int
    cores: int
    """Each node runs this many threads, which may be hyperthreads."""
    link_gbps: float = 10.0
    node_bytes: float = math.inf
    topology: Topology | None = None
    """Without this, a node has no hyperthreads and is one NUMA node."""
    gpus: int = 0
    """The nodes have so many between them. A run on CPUs counts none."""
    gpu_bytes: float = 16 * 2**30
    """Ray does not tell how much memory a GPU has, so a cluster's are taken to be small."""

    @property
    def numa_threads(self) -> int:
        """A worker with more threads than this would read much of its memory from another socket."""
        return self.cores // self._numa_nodes_for(self.cores)

    def physical_cores_of_a_worker(self, layout: Layout) -> float:
        _, cores, numa_nodes = self.topology or (self.cores, self.cores, 1)
        within_reach = cores * self._numa_nodes_for(layout.threads) / numa_nodes
        return min(min(cores, self.cores) / self.workers_on_a_node(layout), within_reach)

    def _numa_nodes_for(self, threads: int) -> int:
        return -(-threads * self.topology.numa_nodes // self.topology.threads) if self.topology else 1

    def slots(self, threads: int) -> int:
        """Return how many workers of that many threads the nodes hold."""
        return min(self.nodes * (self.cores // threads), self.gpus or self.nodes * self.cores)

    def workers_on_a_node(self, layout: Layout) -> int:
        """Return the most workers that share a node, when they are packed."""
        most = math.ceil(self.slots(layout.threads) / self.nodes)
        return max(min(layout.workers, most), -(-layout.workers // self.nodes))

    def room(self, layout: Layout) -> float:
        """Return the memory of a node, or of a GPU if the workers have those."""
        return self.node_bytes if layout.device == "cpu" else self.gpu_bytes


def share(total: int, parts: int, index: int) -> range:
    """Return one of `parts` consecutive ranges that cover `total`. Their lengths differ by 1 at most."""
    return range(total * index // parts, total * (index + 1) // parts)


def rank_order(nodes: Sequence[str], vocab: int) -> list[int]:
    """Given each slot's node, return the slot for each rank, so that a vocabulary group spans few nodes."""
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
