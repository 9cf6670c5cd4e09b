"""How workers find one another."""

import time
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist

TIMEOUT = timedelta(minutes=5)
"""The longest that a worker waits for another."""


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
