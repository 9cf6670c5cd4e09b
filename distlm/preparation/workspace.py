"""Where an unfinished `prepare` keeps its work, and the tasks that fill it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

from distlm.corpus.dataset import WORKSPACE
from distlm.errors import UserError
from distlm.store.folder import Folder

_OWNER, _PIECES = "owner.json", "pieces"
_READERS = 16


class Task(Protocol):
    @property
    def result(self) -> Folder:
        """The object that it stores last. A task whose result exists is finished."""

    def __call__(self) -> Iterator[int]:
        """Does the work, and says now and then how many more tokens it has dealt with."""


Runner = Callable[[list[Callable[[], Iterator[Any]]]], Iterator[Any]]
"""Runs generators somewhere, and gives what they give in any order."""


@dataclass(frozen=True)
class Workspace:
    out: Folder
    origin: str
    """A fingerprint of the inputs and the settings."""

    @property
    def root(self) -> Folder:
        return self.out / WORKSPACE

    @property
    def pieces(self) -> Folder:
        """Each is named for its own input and settings, so it also serves a `prepare` of other files."""
        return self.root / _PIECES

    @property
    def own(self) -> Folder:
        """For what holds only for this origin."""
        return self.root / self.origin

    def take(self) -> None:
        self.root.put_json(_OWNER, self.origin)
        for name in set(self.root.names()) - {_OWNER, _PIECES, self.origin}:
            self.root.delete(name)

    def check(self) -> None:
        """That this process sees the same folder, and that no other `prepare` has taken it."""
        self.out.mark_reachable()
        if not self.root.is_file(_OWNER):
            cure = "put --out on storage that every node shares, or set workers=1"
            raise UserError(f"{self.root} is gone, or is not shared; {cure}")
        if self.root.get_json(_OWNER) != self.origin:
            raise UserError(f"another prepare has begun to write {self.out}; choose another --out")


def guarded(work: Workspace, task: Task) -> Iterator[int | None]:
    """The task's progress, and None when it has finished."""
    work.check()
    yield from task()
    yield None


def results(tasks: Iterable[Task]) -> list[Any]:
    """Of tasks that store JSON."""
    with ThreadPoolExecutor(_READERS) as threads:
        return list(threads.map(lambda task: task.result.get_json(""), tasks))
