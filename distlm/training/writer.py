"""Stores a worker's tensors while it goes on training."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from distlm.store.tensors import Piece

Part = tuple[Tensor, Callable[[Tensor], Piece]]
"""Rows that training may go on to change, and how to store them."""


class Writer:
    """Copies parts aside for a thread to store. With its buffer full, it waits for that thread."""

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
        """What a job stored, once it is all there. Asking for one forgets those before it."""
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
