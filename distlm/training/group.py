"""A worker group lets the loop call its workers in the same way wherever they run."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torch

from distlm.environment import variables
from distlm.errors import OutOfMemory
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import WorkerContext

STRETCH_SECONDS = 0.5
_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"  # A worker on a GPU sets this variable.

Worker = TypeVar("Worker", covariant=True)
Built = TypeVar("Built")
Result = TypeVar("Result")


class WorkerGroup(Protocol[Worker]):
    layout: Layout
    members: list[dict[str, Any]]
    """Each entry has a worker's rank, node and pid."""

    def build(self, make: Callable[[WorkerContext], Built]) -> "WorkerGroup[Built]":
        """Make a worker at every rank, in place of any that is there, and return this group."""

    def call(self, action: Callable[[Worker], Result]) -> list[Result]:
        """Run `action` on every worker at once, and return the results in rank order.

        The action is sent to other processes, so it should capture only the arguments that it passes on.
        """


class _TorchSettings(NamedTuple):
    """These are the global settings of torch that a worker changes or relies on, with their defaults."""

    threads: int
    has_gradients: bool = True
    dtype: torch.dtype = torch.float32
    is_deterministic: bool = False
    only_warns: bool = False
    fills_memory: bool = True

    @classmethod
    def current(cls) -> Self:
        return cls(
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        )

    def swap_in(self) -> Self:
        """Apply these settings, and return the ones that they replace."""
        before = self.current()
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(self.has_gradients)
        torch.set_default_dtype(self.dtype)
        if (self.is_deterministic, self.only_warns) != (before.is_deterministic, before.only_warns):
            # The first such call imports torch's compiler, which takes seconds.
            torch.use_deterministic_algorithms(self.is_deterministic, warn_only=self.only_warns)
        torch.utils.deterministic.fill_uninitialized_memory = self.fills_memory  # type: ignore[attr-defined]
        return before


class LocalGroup:
    """This group is a single worker in the calling process."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._torch = layout, _TorchSettings(layout.threads)
        self._cublas = os.environ.get(_CUBLAS)
        self.members = [{"rank": 0, "node": socket.gethostname(), "pid": os.getpid()}]

    def build(self, make: Callable[[WorkerContext], Any]) -> "LocalGroup":
        with self._as_worker():
            self._worker = make(WorkerContext(self.layout))
        return self

    def call(self, action: Callable[[Any], Result]) -> list[Result]:
        with self._as_worker():
            return [action(self._worker)]

    @contextmanager
    def _as_worker(self) -> Iterator[None]:
        """Give torch the worker's settings in place of the caller's, and explain a shortage of memory."""
        callers = self._torch.swap_in()
        try:
            with variables({_CUBLAS: self._cublas}):
                yield
                self._cublas = os.environ.get(_CUBLAS)
        except (MemoryError, RuntimeError) as error:
            if shortage := OutOfMemory.behind(error, "the worker"):
                raise shortage from error
            raise
        finally:
            self._torch = callers.swap_in()


class Pacer(Generic[Built, Result]):
    """A pacer runs work in stretches, which are long enough to hide a call's cost but let a run stop soon."""

    def __init__(
        self, group: WorkerGroup[Built], action: Callable[[Built, range], Result], seconds: float = math.inf
    ) -> None:
        self._group, self._action, self._seconds, self._length = group, action, seconds, 1

    def run(self, work: range) -> tuple[range, list[Result]]:
        """Do the first part of `work`. Return that part, and each worker's result."""
        action, part, start = self._action, work[: self._length], time.perf_counter()
        results = self._group.call(lambda worker: action(worker, part))
        fitting = int(len(part) * min(self._seconds, STRETCH_SECONDS) / (time.perf_counter() - start))
        self._length = max(1, min(fitting, 8 * self._length))
        return part, results
