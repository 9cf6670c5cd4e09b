"""A worker's two lines of communication. There is no global process group."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from distlm.parallel.layout import Layout, share
from distlm.parallel.memory_link import MemoryLink
from distlm.parallel.network_link import NetworkLink
from distlm.parallel.rendezvous import Rendezvous, RendezvousStore


class Link(Protocol):
    """Collectives on contiguous tensors. Every member gets the same bits."""

    def start_sum(self, tensor: Tensor) -> Callable[[], object]: ...

    def gather(self, tensor: Tensor, stacked: Tensor) -> None: ...


@dataclass
class Traffic:
    collectives: int = 0
    bytes: int = 0
    """What this worker put into them."""
    seconds: float = 0.0
    """Time inside them, which includes waiting for the others."""


class Axis:
    """The workers in one row or one column of the mesh."""

    def __init__(self, rank: int = 0, size: int = 1, link: Link | None = None) -> None:
        self.rank, self.size, self.link = rank, size, link
        self.traffic = Traffic()
        self._entered = math.inf

    def share(self, total: int) -> range:
        return share(total, self.size, self.rank)

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over the axis. One collective."""
        self.start_sum(tensor)()
        return tensor

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """As `sum`, but `tensor` is not to be touched until the returned function has been called."""
        if not self.link:
            return lambda: None
        with self._timed(sent=tensor):
            wait = self.link.start_sum(tensor)

        def finish() -> None:
            with self._timed():
                wait()

        return finish

    def gather(self, tensor: Tensor) -> Tensor:
        """Every member's `tensor`, stacked in rank order. One collective."""
        if not self.link:
            return tensor[None]
        stacked = tensor.new_empty(self.size, *tensor.shape)
        with self._timed(sent=tensor):
            self.link.gather(tensor, stacked)
        return stacked

    def waited_seconds(self) -> float:
        """In the collective that is under way, or 0."""
        return max(0.0, time.perf_counter() - self._entered)

    @contextmanager
    def _timed(self, sent: Tensor | None = None) -> Iterator[None]:
        self._entered = time.perf_counter()
        yield
        self.traffic.seconds += self.waited_seconds()
        self._entered = math.inf
        if sent is not None:
            self.traffic.collectives += 1
            self.traffic.bytes += sent.nbytes


@dataclass(frozen=True)
class WorkerContext:
    """A worker's place in the mesh, and the means to find the others."""

    layout: Layout
    rank: int = 0
    rendezvous: Rendezvous | None = None
    node: str = ""
    """The same for workers that may share memory."""


class Mesh:
    def __init__(self, context: WorkerContext) -> None:
        data_shard, vocab_shard = divmod(context.rank, context.layout.vocab)
        self.vocab = _connect(context, f"vocab{data_shard}/", vocab_shard, context.layout.vocab)
        """The workers that see the same examples and own different output rows."""
        self.data = _connect(context, f"data{vocab_shard}/", data_shard, context.layout.data)
        """The workers that own the same output rows and see different examples."""


def _connect(context: WorkerContext, name: str, rank: int, size: int) -> Axis:
    if size == 1:
        return Axis()
    assert context.rendezvous is not None
    store = RendezvousStore(context.rendezvous, name)
    device = context.layout.device
    in_memory = MemoryLink.connect(store, rank, size, context.node) if device == "cpu" else None
    return Axis(rank, size, in_memory or NetworkLink(store, rank, size, device))
