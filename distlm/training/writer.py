"""The writer stores a worker's tensors in the background, so that training can go on."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from distlm.store.tensors import Piece

Part = tuple[Tensor, Callable[[Tensor], Piece]]
"""A part is some rows, which training may later change, and a function that stores them."""


class Writer:
    """A writer copies parts for a thread to store, and waits for that thread when its buffer is full."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._room, self._held_bytes = threading.Condition(), 0
        self._jobs: dict[str, list[Future[Piece]]] = {}
        self._fault: Exception | None = None

    def start(self, job: str, parts: Iterable[Part], buffer_bytes: int) -> None:
        self._jobs[job] = []
        for values, store in parts:
            with self._room:
                while self._held_bytes and self._held_bytes + values.nbytes > buffer_bytes:
                    self._room.wait()
                self._held_bytes += values.nbytes
            self._jobs[job].append(self._thread.submit(self._store, values.to("cpu", copy=True), store))

    def pieces(self, job: str, wait: bool) -> list[Piece] | None:
        """Return a job's pieces, or None until all are stored. Asking for a job forgets the earlier ones."""
        while (oldest := next(iter(self._jobs))) != job:
            del self._jobs[oldest]
        if wait or all(each.done() for each in self._jobs[job]):
            return [each.result() for each in self._jobs[job]]
        return None

    def _store(self, values: Tensor, store: Callable[[Tensor], Piece]) -> Piece:
        try:
            if self._fault:
                raise self._fault
            return store(values)
        except Exception as error:
            self._fault = error
            raise
        finally:
            with self._room:
                self._held_bytes -= values.nbytes
                self._room.notify()
