"""The loop's view of the workers, wherever they run."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from distlm.errors import OutOfMemory
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Seat

STRETCH_SECONDS = 0.5


class Crew(Protocol):
    layout: Layout
    members: list[dict[str, Any]]
    """Each worker's rank, node and pid."""

    def build(self, make: Callable[[Seat], Any]) -> None:
        """Put a worker in each seat."""

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method on every worker at once. Returns their results in rank order."""


class SoloCrew:
    """One worker in this process."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.members = [{"rank": 0, "node": socket.gethostname(), "pid": os.getpid()}]

    def build(self, make: Callable[[Seat], Any]) -> None:
        with _shortage_explained():
            self._worker = make(Seat(self.layout))

    def call(self, method: str, *arguments: Any) -> list[Any]:
        with _shortage_explained():
            return [getattr(self._worker, method)(*arguments)]


@contextmanager
def _shortage_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if shortage := OutOfMemory.behind(error, "the worker"):
            raise shortage from error
        raise


class Pacer:
    """Hands out work in stretches long enough to hide a call's cost, and short enough to stop soon."""

    def __init__(self, crew: Crew, method: str) -> None:
        self._crew, self._method, self._length = crew, method, 1

    def run(self, work: range) -> tuple[range, list[Any]]:
        """Do the first part of `work`. Returns that part, and one result for each data shard."""
        part, start = work[: self._length], time.perf_counter()
        results = self._crew.call(self._method, part)
        fitting = int(len(part) * STRETCH_SECONDS / (time.perf_counter() - start))
        self._length = max(1, min(fitting, 8 * self._length))
        return part, results[:: self._crew.layout.vocab]
