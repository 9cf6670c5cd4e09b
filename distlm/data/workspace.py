"""An unfinished `prepare` or `ngram` keeps the results of its tasks in a workspace, so that it can resume."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from distlm.data.dataset import WORKSPACE
from distlm.errors import UserError
from distlm.progress import Meter
from distlm.store.folder import Folder
from distlm.store.model_folder import COUNTING
from distlm.store.threads import in_threads

_OWNER, _PIECES = "owner.json", "pieces"
_FOLDERS = {"prepare": WORKSPACE, "ngram": COUNTING}

log = logging.getLogger(__name__)


class Task(Protocol):
    @property
    def result(self) -> Folder:
        """Return the object that the task stores last. The task is finished once that exists."""

    def __call__(self) -> Iterator[int]:
        """Do the work, and from time to time yield how many more tokens are done."""


Runner = Callable[[list[Callable[[], Iterator[Any]]]], Iterator[Any]]
"""A runner runs generators, here or on a cluster, and yields their values in any order."""


@dataclass(frozen=True)
class Workspace:
    out: Folder
    origin: str
    """This is a fingerprint of the inputs and the settings."""
    command: str = "prepare"

    @property
    def root(self) -> Folder:
        return self.out / _FOLDERS[self.command]

    @property
    def pieces(self) -> Folder:
        """Return the folder of scanned pieces. Each is named by its input, so other origins reuse it."""
        return self.root / _PIECES

    @property
    def own(self) -> Folder:
        """Return the folder for results that are valid only for this origin."""
        return self.root / self.origin

    def claim(self) -> None:
        self.root.put_json(_OWNER, self.origin)
        for name in set(self.root.names()) - {_OWNER, _PIECES, self.origin}:
            self.root.delete(name)

    def check(self) -> None:
        """Check that this process sees the workspace, and that no other command has claimed it."""
        self.out.mark_reachable()
        if not self.root.is_file(_OWNER):
            cure = "put --out on storage that every node shares, or set workers=1"
            raise UserError(f"{self.root} is gone, or is not shared; {cure}")
        if self.root.get_json(_OWNER) != self.origin:
            raise UserError(f"another {self.command} has begun to write {self.out}; choose another --out")

    def run_stage(self, run: Runner, name: str, tasks: Sequence[Task]) -> None:
        """Run the tasks that have not finished, and show their progress."""
        stored = {*self.pieces.names(), *self.own.names()}
        waiting = [task for task in tasks if task.result.name not in stored]
        done, tokens = len(tasks) - len(waiting), 0
        if done:
            log.info("%s: %d of %d pieces were already finished", name, done, len(tasks))
        with closing(Meter(len(tasks))) as meter:
            for progress in run([partial(_run_task, self, task) for task in waiting]):
                done, tokens = done + (progress is None), tokens + (progress or 0)
                text = f"{name}: {done:,} of {len(tasks):,} pieces"
                meter.show(done, f"{text}, {tokens:,} tokens" if tokens else text)


def _run_task(work: Workspace, task: Task) -> Iterator[int | None]:
    """Check the workspace and run the task. Yield its progress, and then None when it has finished."""
    work.check()
    yield from task()
    yield None


def results(tasks: Iterable[Task]) -> list[Any]:
    """Read the results of tasks that store JSON."""
    return list(in_threads(lambda task: task.result.get_json(""), list(tasks)))
