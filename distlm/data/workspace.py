"""Write an output folder in tasks, so that the same command goes on after an interruption.

`prepare`, `ngram` and `score --out` each keep a hidden workspace in their output folder. Tasks exchange data
through it. A task ends by storing a receipt there, and work that has a receipt is not done again.
"""

import logging
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from distlm.data.dataset import fingerprint
from distlm.errors import UserError
from distlm.progress import Meter
from distlm.store.folder import Folder
from distlm.store.threads import in_threads

_OWNER = "owner.json"

Receipt = Any
"""A receipt is any JSON that tells the driver what came of a piece of work."""
Task = Callable[[], Receipt | Generator[int, None, Receipt]]
"""A task returns its receipt. A long one is a generator, which yields how many more tokens it has done."""
Runner = Callable[[list[Callable[[], Iterator[Any]]]], Iterator[Any]]
"""A runner runs generators, here or on a cluster, and yields their values in any order."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Receipts:
    """These are the receipts of one stage, by the names of their pieces. Each task writes one file."""

    folder: Folder

    def put(self, receipts: dict[str, Receipt]) -> None:
        self._file(list(receipts)).put_json("", receipts)

    def get(self, name: str) -> Receipt:
        """Return the receipt of a piece that had a task to itself."""
        return self._file([name]).get_json("")[name]

    def read(self, is_stale: Callable[[str, Receipt], bool] | None = None) -> dict[str, Receipt]:
        """Return every receipt but the stale ones, which are deleted so that none can fit again later."""

        def read_file(file: str) -> dict[str, Receipt]:
            stored = self.folder.get_json(file)
            valid = {name: stored[name] for name in stored if not (is_stale and is_stale(name, stored[name]))}
            if not valid:
                self.folder.delete(file)
            elif len(valid) < len(stored):
                self.folder.put_json(file, valid)
            return valid

        files = [file for file in self.folder.names() if file.endswith(".json")]
        return {name: receipt for found in in_threads(read_file, files) for name, receipt in found.items()}

    def _file(self, names: list[str]) -> Folder:
        return self.folder / f"{fingerprint(names)}.json"


@dataclass(frozen=True)
class Workspace:
    out: Folder
    name: str
    origin: str
    """This is a fingerprint of all that the results depend on."""

    @property
    def root(self) -> Folder:
        return self.out / self.name

    @property
    def own(self) -> Folder:
        """Return the folder for results that are valid only for this origin."""
        return self.root / self.origin

    def claim(self, keep: Collection[str] = ()) -> None:
        """Take the workspace over. Delete the work of other origins, but for the names in `keep`."""
        self.root.put_json(_OWNER, self.origin)
        for name in set(self.root.names()) - {_OWNER, self.origin, *keep}:
            self.root.delete(name)

    def check(self) -> None:
        """Check that this process sees the workspace, and that no other command has claimed it."""
        self.out.mark_reachable()
        if not self.root.is_file(_OWNER):
            cure = "put --out on storage that every node shares, or set workers=1"
            raise UserError(f"{self.root} is gone, or is not shared; {cure}")
        if self.root.get_json(_OWNER) != self.origin:
            raise UserError(f"another command has begun to write {self.out}; choose another --out")

    def map(self, run: Runner, stage: str, task: Callable[[Any], Receipt], items: Sequence[Any]) -> list[Any]:
        """Run a task for each item, and return the receipts in order. The origin must decide the items."""
        tasks = {str(number): partial(task, item) for number, item in enumerate(items)}
        found = self.run_stage(run, stage, tasks, Receipts(self.own / stage))
        return [found[name] for name in tasks]

    def run_stage(
        self,
        run: Runner,
        stage: str,
        tasks: Mapping[str, Task],
        receipts: Receipts,
        is_stale: Callable[[str, Receipt], bool] | None = None,
    ) -> dict[str, Receipt]:
        """Run the tasks that lack a valid receipt, and show their progress. Return the receipts by name."""
        found = receipts.read(is_stale)
        waiting = [name for name in tasks if name not in found]
        done, tokens = len(tasks) - len(waiting), 0
        if done:
            log.info("%s: %d of %d pieces were already finished", stage, done, len(tasks))
        with closing(Meter(len(tasks))) as meter:
            for progress in run([partial(self._run_task, name, tasks[name], receipts) for name in waiting]):
                if progress is None:
                    done += 1
                else:
                    tokens += progress
                text = f"{stage}: {done:,} of {len(tasks):,} pieces"
                meter.show(done, f"{text}, {tokens:,} tokens" if tokens else text)
        return found | dict(zip(waiting, in_threads(receipts.get, waiting), strict=True))

    def _run_task(self, name: str, task: Task, receipts: Receipts) -> Iterator[int | None]:
        """Yield the task's progress, and then None once its receipt is stored."""
        self.check()
        outcome = task()
        receipt = (yield from outcome) if isinstance(outcome, Generator) else outcome
        receipts.put({name: receipt})
        yield None
