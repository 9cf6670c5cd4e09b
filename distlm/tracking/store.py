"""Find or create a folder's run in an MLflow tracking store, and write to it."""

import itertools
import logging
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from distlm import __version__
from distlm.store.folder import Folder, redact
from distlm.store.run_folder import MIRRORS
from distlm.tracking.mirror import SQLITE, mirrored_ids

# This tag makes MLflow show its pages for training, not those for prompts and traces.
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_STATES = {"running": "RUNNING", "finished": "FINISHED", "paused": "KILLED", "failed": "FAILED"}

log = logging.getLogger(__name__)


@dataclass
class TrackedRun:
    """This is one run of a store."""

    client: MlflowClient
    id: str

    def set_tag(self, key: str, value: str) -> None:
        self.client.set_tag(self.id, key, value)

    def log_metrics(self, metrics: Iterable[tuple[str, float, int]]) -> None:
        """Log metrics, each a name, a value and a step, whether or not the run has them."""
        now = int(time.time() * 1000)
        self.client.log_batch(self.id, [Metric(name, value, now, step) for name, value, step in metrics])

    def log_changed(self, metrics: dict[str, float], step: int = 0) -> None:
        logged = self.client.get_run(self.id).data.metrics
        self.log_metrics((name, value, step) for name, value in metrics.items() if logged.get(name) != value)

    def describe(self, settings: dict[str, Any], tags: dict[str, str]) -> None:
        """Log settings and tags. MLflow's parameters cannot change, so a changed one becomes a tag."""
        logged = self.client.get_run(self.id).data
        values = {key: str(value) for key, value in settings.items()}
        changed = {
            f"resumed.{key}": value
            for key, value in values.items()
            if logged.params.get(key, value) != value or f"resumed.{key}" in logged.tags
        }
        tags = changed | {"distlm.version": __version__} | {key: redact(value) for key, value in tags.items()}
        params = [Param(key, value) for key, value in values.items() if key not in logged.params]
        self.client.log_batch(self.id, params=params, tags=[RunTag(*tag) for tag in tags.items()])

    def set_state(self, state: str) -> None:
        run = self.client.get_run(self.id)
        if (run.info.status, run.data.tags.get("distlm.state")) == (_STATES[state], state):
            return
        self.set_tag("distlm.state", state)
        if state == "running":
            self.client.update_run(self.id, status=_STATES[state])
        else:
            self.client.set_terminated(self.id, _STATES[state])

    def register(self, name: str, model_uri: str) -> None:
        """Register the model as a new version under `name`, unless it already is one."""
        with _unless_it_exists():
            self.client.create_registered_model(name)
        versions = self.client.search_model_versions(f"run_id = '{self.id}'")
        if not any((known.name, known.source) == (name, model_uri) for known in versions):
            self.client.create_model_version(name, model_uri, self.id, model_id=model_uri.rpartition("/")[2])


class TrackingStore:
    def __init__(self, uri: str, experiment: str) -> None:
        self._uri, self._experiment = uri, experiment
        self._database = Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None
        if self._database:
            _create_database(self._database)
        self.client = MlflowClient(uri)

    def run_of(self, folder: Folder, name: str, key: str = "") -> TrackedRun:
        """Return the folder's run, creating it if need be. `key` tells several runs apart."""
        ids, entry = mirrored_ids(folder), f"{redact(self._uri)} {key}".strip()
        if entry in ids:
            try:
                if self.client.get_run(ids[entry]).info.lifecycle_stage == "active":
                    return TrackedRun(self.client, ids[entry])
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        created = str(self.client.create_run(self._experiment_id(), run_name=name).info.run_id)
        folder.put_json(MIRRORS, ids | {entry: created})
        return TrackedRun(self.client, created)

    def known_run(self, folder: Folder) -> TrackedRun | None:
        """Return the folder's run, if it has been sent here."""
        run_id = mirrored_ids(folder).get(redact(self._uri))
        return TrackedRun(self.client, run_id) if run_id else None

    def _experiment_id(self) -> str:
        """Find or create the experiment. A deleted one keeps its name, so NAME-2 or the like stands in."""
        numbered = (f"{self._experiment}-{number}" for number in itertools.count(2))
        experiments = map(self._named, itertools.chain([self._experiment], numbered))
        found = next(each for each in experiments if each.lifecycle_stage == "active")
        if found.name != self._experiment:
            log.warning("MLflow's experiment %r is deleted, so this goes to %r", self._experiment, found.name)
        return str(found.experiment_id)

    def _named(self, name: str) -> Experiment:
        if self.client.get_experiment_by_name(name) is None:
            artifacts = self._database.with_name("mlartifacts").as_uri() if self._database else None
            with _unless_it_exists():  # Another run may create it first.
                self.client.create_experiment(name, artifacts, _FOR_TRAINING)
        return self.client.get_experiment_by_name(name)


@contextmanager
def _unless_it_exists() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _create_database(path: Path) -> None:
    """Build a new store under a draft name and link it in, because concurrent builds corrupt it."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        MlflowClient(f"{SQLITE}{draft}").search_experiments()
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
