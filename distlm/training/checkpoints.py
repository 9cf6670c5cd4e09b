"""Checkpoints and best weights: every shard writes its pieces, and then one manifest commits them."""

import logging
from dataclasses import asdict, dataclass

from distlm.config.schema import ModelConfig
from distlm.corpus.dataset import Dataset
from distlm.errors import DamagedError
from distlm.model.folder import BEST, CHECKPOINTS, StoredModel, commit_model, committed_checkpoints
from distlm.model.tensors import Piece
from distlm.storage import Folder
from distlm.tracking.lease import Lease
from distlm.training.crew import Crew

log = logging.getLogger(__name__)


@dataclass
class Position:
    """All that the loop knows of a run, beyond the workers' tensors."""

    step: int = 0
    epochs: int = 0
    """`train.epochs` when the step was taken."""
    train_seconds: float = 0.0
    validated_step: int = 0
    best_perplexity: float | None = None
    best_step: int | None = None
    patient_since: int = 0
    finished_epochs: int | None = None
    """`train.epochs` when the run finished, if it has."""
    # Sums since the last row of metrics.
    row_loss: float = 0.0
    row_tokens: int = 0
    row_seconds: float = 0.0


class Checkpoints:
    def __init__(self, lease: Lease, crew: Crew, model: ModelConfig, data: Dataset) -> None:
        self._lease, self._crew, self._model, self._data = lease, crew, model, data
        self._folder = lease.run / CHECKPOINTS
        self._latest: tuple[str, Position] | None = None

    @property
    def step(self) -> int:
        """The step of the latest whole checkpoint."""
        return self._latest[1].step if self._latest else 0

    def restore(self) -> Position | None:
        """Load the newest whole checkpoint, if the run has any."""
        faults = []
        for name in committed_checkpoints(self._lease.run):
            try:
                stored = StoredModel(self._folder / name)
                self._crew.call("load", stored, True)
            except DamagedError as error:
                faults.append(error)
                continue
            self._latest = name, Position(**stored.manifest["training"])
            for fault in faults:
                log.warning("%s; falling back to the checkpoint of step %d", fault, self.step)
            return Position(**stored.manifest["training"])
        if faults:
            raise DamagedError(
                f"{faults[0]}, and no other checkpoint is whole; restore it, or use a new --run"
            )
        return None

    def save(self, position: Position) -> None:
        """Commit a checkpoint, and only then delete all but it and the one before."""
        if self._latest and self._latest[1] == position:
            return
        name = self._name(position)
        pieces = self._write(self._folder / name, "", resumable=True)
        commit_model(
            self._folder / name,
            self._model,
            self._data,
            pieces,
            step=position.step,
            training=asdict(position),
        )
        self._lease.report(checkpoint={"step": position.step, "epochs": position.epochs})
        kept = {name, self._latest[0] if self._latest else name}
        self._latest = name, Position(**asdict(position))
        for old in set(self._folder.names()) - kept:
            if old.startswith("step-"):
                self._folder.delete(old)

    def save_best(self, position: Position) -> None:
        folder, name = self._lease.run / BEST, self._name(position)
        pieces = self._write(folder, f"{name}/", resumable=False)
        commit_model(
            folder,
            self._model,
            self._data,
            pieces,
            step=position.step,
            valid_perplexity=position.best_perplexity,
        )
        for old in folder.names():
            if old.startswith("step-") and old != name:
                folder.delete(old)

    def _name(self, position: Position) -> str:
        return f"step-{position.step:010}-{self._lease.attempt}"

    def _write(self, folder: Folder, prefix: str, resumable: bool) -> list[Piece]:
        pieces = [
            piece for written in self._crew.call("save", folder, prefix, resumable) for piece in written
        ]
        self._lease.confirm()
        return pieces
