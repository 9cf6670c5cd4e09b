"""A worker's two lines of communication. There is no global process group."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from distlm.parallel.layout import Layout, share

TIMEOUT = timedelta(minutes=5)


class Board(Protocol):
    """Where workers post their addresses for one another."""

    def post(self, key: str, value: bytes) -> None: ...

    def read(self, key: str) -> bytes | None: ...


class BoardStore(dist.Store):
    """A torch store on a board. Unlike `TCPStore`, it opens no port and makes no DNS query."""

    def __init__(self, board: Board, prefix: str) -> None:
        super().__init__()
        self._board, self._prefix = board, prefix

    def set(self, key: str, value: Any) -> None:
        self._board.post(self._prefix + key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while (value := self._board.read(self._prefix + key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no worker posted {self._prefix + key}")
            time.sleep(0.005)
        return value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


@dataclass
class Traffic:
    collectives: int = 0
    bytes: int = 0
    """What this worker put into them."""
    seconds: float = 0.0
    """Time inside them, which includes waiting for the others."""


class Axis:
    """The workers in one row or one column of the mesh. Every member gets the same bits from a collective."""

    def __init__(self, rank: int = 0, size: int = 1, store: dist.Store | None = None) -> None:
        self.rank, self.size = rank, size
        self.traffic = Traffic()
        self._store = store  # the group keeps only the C++ half of it alive
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, TIMEOUT) if store and size > 1 else None

    def share(self, total: int) -> range:
        return share(total, self.size, self.rank)

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over the axis. One collective."""
        if self.size > 1:
            with self._counted(tensor):
                self._group.allreduce([tensor]).wait()
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Every member's `tensor`, stacked in rank order. One collective."""
        if self.size == 1:
            return tensor[None]
        stacked = torch.empty(self.size, *tensor.shape, dtype=tensor.dtype, device=tensor.device)
        with self._counted(tensor):
            self._group.allgather([list(stacked)], [tensor]).wait()
        return stacked

    @contextmanager
    def _counted(self, tensor: Tensor) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.traffic.collectives += 1
        self.traffic.bytes += tensor.nbytes
        self.traffic.seconds += time.perf_counter() - start


@dataclass(frozen=True)
class Seat:
    """A worker's place in the mesh, and the means to find the others."""

    layout: Layout
    rank: int = 0
    board: Board | None = None


class Mesh:
    def __init__(self, seat: Seat) -> None:
        def store(name: str) -> BoardStore | None:
            return BoardStore(seat.board, name) if seat.board else None

        data_shard, vocab_shard = divmod(seat.rank, seat.layout.vocab)
        self.vocab = Axis(vocab_shard, seat.layout.vocab, store(f"vocab{data_shard}/"))
        """The workers that see the same examples and own different output rows."""
        self.data = Axis(data_shard, seat.layout.data, store(f"data{vocab_shard}/"))
        """The workers that own the same output rows and see different examples."""
