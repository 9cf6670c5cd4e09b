"""A worker group lets the loop call its workers in the same way wherever they run."""

import math
import time
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from distlm.parallel.layout import Layout
from distlm.parallel.mesh import WorkerContext

STRETCH_SECONDS = 0.5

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
