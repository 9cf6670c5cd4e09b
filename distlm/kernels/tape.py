"""A tape records kernel calls once, and replays them on a team of threads as often as it is run.

The calls hold the arrays' addresses, so a replay works on whatever the arrays hold at the time.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from distlm.kernels.library import recording
from distlm.kernels.team import Task, Team, team_of

_ALWAYS = np.ones(1, np.int64)


class Tape:
    """Tasks may run in any order, and at the same time, unless a `barrier` or a `call` lies between them."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray | Callable[[], object]] = []
        self._tasks: list[Task] = []
        self._phase: list[Task] = []
        self._steps: dict[Team, Sequence[Callable[[], object]]] = {}
        self._kept_alive: dict[int, object] = {}

    @contextmanager
    def task(self, item: int = 0, count: np.ndarray = _ALWAYS) -> Iterator[None]:
        """Record the kernel calls of a `with` block as one task, which runs only while item < count[0]."""
        words, calls = array("q"), 0

        def record(call: array, arrays: list[Any]) -> None:
            nonlocal calls
            calls += 1
            words.extend(call)
            self._keep(*arrays)

        token = recording.set(record)
        try:
            yield
        finally:
            recording.reset(token)
        self._keep(words, count)
        self._phase.append(Task(words.buffer_info()[0], calls, 0, count.ctypes.data, item, 0))

    def barrier(self) -> None:
        """Make later tasks wait for all the earlier ones."""
        end = len(self._tasks) + len(self._phase)
        phase: list[Task] = []  # It is built from the last task back.
        for task in reversed(self._phase):
            goes_on = phase and phase[-1].counter == task.counter and phase[-1].item >= task.item
            run_end = phase[-1].run_end if goes_on else end - len(phase)
            phase.append(task._replace(phase_end=end, run_end=run_end))
        self._tasks, self._phase = self._tasks + phase[::-1], []

    def call(self, function: Callable[[], object]) -> None:
        """Call a Python function, such as a collective, after the earlier tasks and before the later ones."""
        self._close()
        self._parts.append(function)

    def run(self, threads: int) -> None:
        if self._phase or self._tasks:
            self._close()
        team = team_of(threads)
        if len(steps := self._steps.get(team, ())) != len(self._parts):
            steps = self._steps[team] = [
                each if callable(each) else team.runner_of(each) for each in self._parts
            ]
        for step in steps:
            step()

    def _keep(self, *arrays: Any) -> None:
        """Keep the memory that calls point to. Many views share one base, so only that is kept."""
        for each in arrays:
            owner = each if getattr(each, "base", None) is None else each.base
            self._kept_alive[id(owner)] = owner

    def _close(self) -> None:
        self.barrier()
        if self._tasks:
            self._parts.append(np.array(self._tasks, np.int64))
            self._tasks = []
