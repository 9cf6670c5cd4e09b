"""A worker talks along the two axes of the mesh. There is no global process group."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor

from distlm.parallel.layout import Layout, share

TIMEOUT = timedelta(minutes=5)
"""The longest that a worker waits for another."""
_BACKENDS = {"cpu": "ProcessGroupGloo", "cuda": "ProcessGroupNCCL"}
SHORT_SUM_BYTES = 2**20

Wait = Callable[[], None]
"""This finishes a collective that was started. Its tensors must not be touched until then."""


class Rendezvous(Protocol):
    """Short notes that every worker can read."""

    def set(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...


class RendezvousStore(dist.Store):
    """A torch store on a rendezvous. Unlike `TCPStore`, it opens no port and makes no DNS query."""

    def __init__(self, rendezvous: Rendezvous, prefix: str) -> None:
        super().__init__()
        self._rendezvous, self._prefix = rendezvous, prefix

    def set(self, key: str, value: Any) -> None:
        self._rendezvous.set(self._prefix + key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while (value := self._rendezvous.get(self._prefix + key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no worker posted {self._prefix + key}")
            time.sleep(0.005)
        return value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._rendezvous.get(self._prefix + key) is not None for key in keys)

    def clone(self) -> "RendezvousStore":
        return self

    def barrier(self, key: str, rank: int, size: int) -> None:
        """Return once every member has called this with the same key."""
        self.set(f"{key}/{rank}", "")
        self.wait([f"{key}/{member}" for member in range(size)])


@dataclass
class Traffic:
    collectives: int = 0
    bytes: int = 0
    """This counts what the worker put into the collectives, except rows that it addressed to itself."""
    seconds: float = 0.0
    """This is the time spent inside them, which includes waiting for the other workers."""


class Axis:
    """An axis is the workers of one row or one column of the mesh.

    Collectives take contiguous tensors, and give every member the same bits. On an axis of one they are free.
    """

    def __init__(
        self, rank: int = 0, size: int = 1, store: RendezvousStore | None = None, device: str = "cpu"
    ) -> None:
        self.rank, self.size, self.traffic = rank, size, Traffic()
        self.for_indices = self
        """This axis of the same workers carries row numbers on the CPU, so another thread can use it."""
        self._store, self._entered = store, math.inf  # The group keeps only the store's C++ half alive.
        self._is_on_host = device == "cpu"
        self._tags = itertools.cycle(range(2**15))
        self._under_way: list[list[Any]] = []
        if size > 1:
            self._group: Any = getattr(dist, _BACKENDS[device])(store, rank, size, timeout=TIMEOUT)

    def share(self, total: int) -> range:
        return share(total, self.size, self.rank)

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over the axis, and return it."""
        self.start_sum(tensor)()
        return tensor

    def start_sum(self, tensor: Tensor) -> Wait:
        if self.size == 1:
            return lambda: None
        if self.size > 2 and tensor.is_cpu and tensor.nbytes <= SHORT_SUM_BYTES:
            return self._start_short_sum(tensor.view(-1))
        return self._start(tensor.nbytes, lambda: [self._group.allreduce([tensor])])

    def _start_short_sum(self, values: Tensor) -> Wait:
        """Let each member sum one share and send it to all. gloo's ring would take two rounds a member."""
        summed = self._start_shared_sum(values)
        return lambda: self._send_to_all(values, summed())

    def start_sum_to_owners(self, values: Tensor, owned: Sequence[range]) -> Wait:
        """Sum a vector that is divided into consecutive ranges. A member gets only its own range's sum.

        The numbers go by way of even shares, so no link is overloaded, however unequal the ranges are.
        """
        summed, mine = self._start_shared_sum(values), owned[self.rank]
        return lambda: self._regroup(values[mine.start : mine.stop], owned, summed(), self._shares(values))

    def send_from_owners(self, values: Tensor, owned: Sequence[range]) -> None:
        """Fill every range of a vector with what its owner has there."""
        shared, mine = values.new_empty(len(self.share(len(values)))), owned[self.rank]
        self._regroup(shared, self._shares(values), values[mine.start : mine.stop], owned)
        self._send_to_all(values, shared)

    def _shares(self, values: Tensor) -> list[range]:
        return [share(len(values), self.size, member) for member in range(self.size)]

    def _start_shared_sum(self, values: Tensor) -> Callable[[], Tensor]:
        """Start a sum, and return a function that waits for this member's share of it."""
        sizes = list(map(len, self._shares(values)))
        terms = values.new_empty(self.size, sizes[self.rank])
        wait = self.start_all_to_all(terms.view(-1), [sizes[self.rank]] * self.size, values, sizes)

        def summed() -> Tensor:
            wait()
            return terms.sum(0)

        return summed

    def _send_to_all(self, values: Tensor, shared: Tensor) -> None:
        sizes = list(map(len, self._shares(values)))
        self._start_messages(values.split(sizes), [shared] * self.size)()

    def _regroup(self, out: Tensor, wanted: Sequence[range], part: Tensor, held: Sequence[range]) -> None:
        """Turn one division of a vector among the members into another."""

        def overlaps(mine: range, theirs: Sequence[range]) -> list[int]:
            return [len(range(max(mine.start, other.start), min(mine.stop, other.stop))) for other in theirs]

        self.start_all_to_all(
            out, overlaps(wanted[self.rank], held), part, overlaps(held[self.rank], wanted)
        )()

    def gather(self, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        """Return every member's `tensor`, stacked in rank order."""
        if self.size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.size, *tensor.shape) if out is None else out
        self._start(tensor.nbytes, lambda: [self._group.allgather([list(stacked)], [tensor])])()
        return stacked

    def start_all_to_all(
        self, out: Tensor, received: Sequence[int], rows: Tensor, sent: Sequence[int]
    ) -> Wait:
        """Send each member its run of `rows`, of length `sent[member]`, and receive theirs in `out`."""
        return self._start_messages(out.split(list(received)), rows.split(list(sent)))

    def _start_messages(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Wait:
        """Exchange a tensor with each member.

        gloo's own all-to-all sends before it asks to receive. The request then queues behind the data, so a
        link carries one direction at a time. Here the requests go first, and empty messages are left out.
        """
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        size, tag = sum(sent[peer].nbytes for peer in peers), next(self._tags)
        if not sent[self.rank].is_cpu:
            return self._start(size, lambda: [self._group.alltoall(list(received), list(sent))])

        def post() -> list[Any]:
            works = [
                self._group.recv([received[peer]], peer, tag) for peer in peers if received[peer].numel()
            ]
            works += [self._group.send([sent[peer]], peer, tag) for peer in peers if sent[peer].numel()]
            return works

        wait = self._start(size, post)
        received[self.rank].copy_(sent[self.rank])
        return wait

    def all_to_all(self, received: Sequence[int], rows: Tensor, sent: Sequence[int]) -> Tensor:
        if self.size == 1:
            return rows
        out = rows.new_empty(sum(received), *rows.shape[1:])
        self.start_all_to_all(out, received, rows, sent)()
        return out

    def waited_seconds(self) -> float:
        """Return how long the current collective has taken so far, or 0.

        NCCL only holds a worker up while it connects, which can take a minute and is no sign of a fault.
        """
        return max(0.0, time.perf_counter() - self._entered) * self._is_on_host

    def _start(self, size: int, post: Callable[[], list[Any]]) -> Wait:
        with self._timed():
            works = post()
        self._under_way = [*filter(None, self._under_way), works]  # gloo drops a message that nobody holds.
        self.traffic.collectives += 1
        self.traffic.bytes += size

        def wait() -> None:
            with self._timed():
                while works:
                    works.pop(0).wait()

        return wait

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._entered = time.perf_counter()
        yield
        self.traffic.seconds += self.waited_seconds()
        self._entered = math.inf


@dataclass(frozen=True)
class WorkerContext:
    """A context gives a worker its place in the mesh, and the means to find the others."""

    layout: Layout
    rank: int = 0
    rendezvous: Rendezvous | None = None


@dataclass(frozen=True)
class Mesh:
    vocab: Axis
    """These workers see the same examples and hold different output rows."""
    data: Axis
    """These workers belong to the same vocabulary shard and see different examples."""

    @classmethod
    def connect(cls, context: WorkerContext) -> "Mesh":
        layout = context.layout
        data_shard, vocab_shard = divmod(context.rank, layout.vocab)

        def axis(name: str, rank: int, size: int, device: str = layout.device) -> Axis:
            store = None if context.rendezvous is None else RendezvousStore(context.rendezvous, name)
            return Axis(rank, size, store, device)

        vocab = axis(f"vocab{data_shard}/", vocab_shard, layout.vocab)
        data = axis(f"data{vocab_shard}/", data_shard, layout.data)
        data.for_indices = axis(f"indices{vocab_shard}/", data_shard, layout.data, "cpu")
        return cls(vocab, data)

    @classmethod
    def alone(cls) -> "Mesh":
        return cls(Axis(), Axis())
