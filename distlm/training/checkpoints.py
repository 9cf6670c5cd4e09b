"""To save a checkpoint or the best weights, every shard writes its pieces and one manifest commits them.

Saves run while training goes on, and are committed in the order in which they were requested.
"""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.errors import DamagedError, DistlmError, Diverged
from distlm.model.stored import StoredNetwork
from distlm.runtime.group import WorkerGroup
from distlm.store.folder import MANIFEST, Folder
from distlm.store.model_folder import BEST, CHECKPOINTS, NEURAL, commit_model, committed_checkpoints
from distlm.store.tensors import Piece
from distlm.store.validation import check_shape
from distlm.training.identity import fixed_settings
from distlm.training.lease import Lease
from distlm.training.state import compare_copies
from distlm.training.warm_start import inheritable
from distlm.training.worker import Worker

_SERIAL = itertools.count()

log = logging.getLogger(__name__)


@dataclass
class Position:
    """A position is the loop's own state, which a checkpoint stores beside the workers' tensors."""

    step: int = 0
    epochs: float = 0
    """This is the length that the run had when the step was taken."""
    train_seconds: float = 0.0
    core_seconds: float = 0.0
    validated_step: int = 0
    validation_tokens: int | None = None
    """The run's perplexities are of this many tokens. Checkpoints of format 1 lack it."""
    best_perplexity: float | None = None
    best_step: int | None = None
    patient_since: int = 0  # Early stopping counts `train.patience` from this step.
    finished_epochs: float | None = None
    """This is the length that the run had when it finished, if it has finished."""
    start_loss: float = 0.0
    excess_loss: float = 0.0
    """The loss of the last few steps has been this much above `start_loss`."""

    # These are sums over the steps since the last row of metrics.
    row_loss: float = 0.0
    row_tokens: int = 0
    row_seconds: float = 0.0


class _Save(NamedTuple):
    folder: Folder
    prefix: str
    commit: Callable[[list[Piece]], None]


class Checkpoints:
    def __init__(
        self,
        config: TrainConfig,
        data: Dataset,
        group: WorkerGroup[Worker],
        lease: Lease,
        flush_metrics: Callable[[], None],
    ) -> None:
        self._config, self._group, self._folder = config, group, lease.run / CHECKPOINTS
        self._lease, self._flush_metrics = lease, flush_metrics
        self._vocabulary = data.vocabulary().stored()
        writers_by_node = Counter(member["node"] for member in group.members)
        self._buffer_bytes = int(config.checkpoint.buffer_mib * 2**20 / max(writers_by_node.values()))
        self._latest: tuple[str, Position] | None = None
        self._writing, self._committing = deque[_Save](), deque[Future[None]]()
        self._committer = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._best_step: int | None = None

    @property
    def step(self) -> int:
        """Return the step of the latest complete checkpoint."""
        return self._latest[1].step if self._latest else 0

    def restore(self) -> Position | None:
        """Load the newest undamaged checkpoint, if the run has any."""
        faults, committed = [], committed_checkpoints(self._lease.run)
        self._lease.confirm()
        _prune(self._folder, set(committed))
        for name in committed:
            try:
                stored = self._load(name)
            except DamagedError as error:
                faults.append(error)
                continue
            self._set_latest(name, Position(**stored.manifest["training"]))
            for fault in faults:
                log.warning("%s; falling back to the checkpoint of step %d", fault, self.step)
            return Position(**stored.manifest["training"])
        if faults:
            raise DamagedError(
                f"{faults[0]}, and no other checkpoint is whole; restore it, or use a new --run"
            )
        return None

    def save(self, position: Position) -> None:
        """Start a checkpoint once earlier saves are complete, except for this step's best weights."""
        if self._best_step != position.step:
            self.collect(wait=True)
        self._best_step = None
        if not self._latest or self._latest[1] != position:
            name = self._name(position)
            commit = partial(self._commit, name, replace(position))
            self._start(_Save(self._folder / name, "", commit), resumable=True)

    def save_best(self, position: Position) -> None:
        self.collect(wait=True)
        self._best_step, name = position.step, self._name(position)
        commit = partial(self._commit_best, name, replace(position))
        self._start(_Save(self._lease.run / BEST, f"{name}/", commit), resumable=False)

    def collect(self, wait: bool) -> None:
        """Commit what the workers have written, and raise any error that a save met."""
        while self._writing:
            save = self._writing[0]
            written = self._written(save.folder, save.prefix, wait)
            if None in written:
                break
            pieces = [piece for own in written for piece in own or ()]
            earlier = list(self._committing)
            self._committing.append(self._committer.submit(self._commit_after, save, pieces, earlier))
            self._writing.popleft()
        while self._committing and (wait or self._committing[0].done()):
            self._committing.popleft().result()

    def close(self) -> None:
        """Wait for the commits under way, and delete the pieces of saves that will never be committed."""
        self._committer.shutdown()
        for save in self._writing:
            with suppress(OSError, DistlmError):
                save.folder.delete(save.prefix)

    def _name(self, position: Position) -> str:
        """Return a name that was never used, as a lost worker may still be writing under an earlier one."""
        return f"step-{position.step:010}-{self._lease.attempt}-{next(_SERIAL):07}"

    def _load(self, name: str) -> StoredNetwork:
        stored = StoredNetwork(self._folder / name)
        check_shape(stored.manifest.get("training"), Position, stored.folder / MANIFEST, "training")
        self._group.call(lambda worker: worker.load(stored, resume=True))
        return stored

    def _written(self, folder: Folder, prefix: str, wait: bool) -> list[list[Piece] | None]:
        return self._group.call(lambda worker: worker.saved(folder, prefix, wait))

    def _start(self, save: _Save, resumable: bool) -> None:
        folder, prefix, buffer_bytes = save.folder, save.prefix, self._buffer_bytes
        compare_copies(self._group.call(lambda worker: worker.copy_digests()))
        self._writing.append(save)
        try:
            self._group.call(lambda worker: worker.start_saving(folder, prefix, resumable, buffer_bytes))
        except Diverged:
            self._writing.pop()
            raise

    def _commit_after(self, save: _Save, pieces: list[Piece], earlier: list[Future[None]]) -> None:
        for commit in earlier:
            commit.result()  # A checkpoint must not refer to best weights that failed to commit.
        self._flush_metrics()
        self._lease.confirm()
        save.commit(pieces)

    def _commit(self, name: str, position: Position, pieces: list[Piece]) -> None:
        """Commit a checkpoint, and only then delete all but it and the one before."""
        self._commit_model(self._folder / name, pieces, position, training=asdict(position))
        kept = {name, self._latest[0] if self._latest else name}
        self._set_latest(name, position)
        _prune(self._folder, kept)

    def _commit_best(self, name: str, position: Position, pieces: list[Piece]) -> None:
        folder = self._lease.run / BEST
        self._commit_model(folder, pieces, position, valid_perplexity=position.best_perplexity)
        _prune(folder, {name})

    def _commit_model(self, folder: Folder, pieces: list[Piece], position: Position, **sections: Any) -> None:
        commit_model(
            folder,
            self._vocabulary,
            pieces,
            family=NEURAL,
            model=asdict(self._config.model),
            step=position.step,
            softmax=self._config.softmax.name,
            normalizer_penalty=self._config.softmax.normalizer_penalty,
            settings=inheritable(fixed_settings(self._config)),
            **sections,
        )

    def _set_latest(self, name: str, position: Position) -> None:
        self._latest = name, position
        self._lease.report(checkpoint={"step": position.step, "epochs": position.epochs})


def _prune(folder: Folder, kept: set[str]) -> None:
    for name in set(folder.names()) - kept:
        if name.startswith("step-"):
            folder.delete(name)
