"""The process that copies a run folder to MLflow. `mirror` starts it and talks to it on stdin."""

import json
import os
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from distlm import __version__
from distlm.config.schema import dotted
from distlm.storage import MANIFEST, Folder, redact
from distlm.tracking.mirror import SQLITE, mirrored_ids
from distlm.tracking.run_folder import CONFIG, MIRRORS, STATUS, read_metrics

_POLL_SECONDS = 5.0
_ORPHAN_SECONDS = 60.0
_BATCH = 1000
_END_STATES = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED"}
_ROW_KINDS = ("loss", "valid_perplexity")


class Sender:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._run, self._offset = request, Folder(request["run"]), 0
        uri = request["uri"]
        self._database = Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None
        if self._database:
            _create_database(self._database)
        self._client = MlflowClient(uri)
        self._id = self._find_or_create()
        self._client.update_run(self._id, status="RUNNING")
        self._send_settings()
        history = {kind: self._client.get_metric_history(self._id, kind) for kind in _ROW_KINDS}
        self._sent = {(kind, metric.step) for kind, metrics in history.items() for metric in metrics}

    def send_metrics(self) -> None:
        """Send the rows that MLflow lacks."""
        rows, offset = read_metrics(self._run, self._offset)
        keyed = {(kind, row["step"]): row for row in rows for kind in _ROW_KINDS if kind in row}
        missing, now = [key for key in keyed if key not in self._sent], int(time.time() * 1000)
        step = _BATCH // max(map(len, rows), default=1)
        for start in range(0, len(missing), step):
            keys = missing[start : start + step]
            metrics = [
                Metric(name, value, now, keyed[key]["step"])
                for key in keys
                for name, value in keyed[key].items()
                if name != "step"
            ]
            self._client.log_batch(self._id, metrics=metrics)
            self._sent.update(keys)
        self._offset = offset

    def send_ending(self) -> None:
        status = self._run.get_json(STATUS)
        if status["writer"]["attempt"] != self._request["attempt"]:
            return  # a later writer's mirror speaks for the run now
        state = "failed" if status["state"] == "running" else status["state"]
        if best := status.get("best"):
            self._client.log_metric(
                self._id, "best_valid_perplexity", best["valid_perplexity"], step=best["step"]
            )
        self._client.set_tag(self._id, "distlm.state", state)
        self._client.set_terminated(self._id, _END_STATES[state])

    def _find_or_create(self) -> str:
        ids, store = mirrored_ids(self._run), redact(self._request["uri"])
        if store in ids:
            try:
                if self._client.get_run(ids[store]).info.lifecycle_stage == "active":
                    return ids[store]
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        created = self._client.create_run(self._experiment(), run_name=self._request["name"])
        self._run.put_json(MIRRORS, ids | {store: created.info.run_id})
        return str(created.info.run_id)

    def _experiment(self) -> str:
        name = self._request["experiment"]
        if self._client.get_experiment_by_name(name) is None:
            artifacts = self._database.with_name("mlartifacts").as_uri() if self._database else None
            try:
                self._client.create_experiment(name, artifact_location=artifacts)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run got there first
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def _send_settings(self) -> None:
        """MLflow's parameters cannot change, so a setting that a resume changed becomes a tag."""
        config = yaml.safe_load(self._run.get(CONFIG))
        del config["tracking"]
        fingerprint = self._run.get_json(MANIFEST)["data_fingerprint"]
        settings = {key: str(value) for key, value in dotted(config).items()} | {
            "data.fingerprint": fingerprint
        }
        logged = self._client.get_run(self._id).data
        tags = {
            f"resumed.{key}": value
            for key, value in settings.items()
            if logged.params.get(key, value) != value or f"resumed.{key}" in logged.tags
        }
        tags |= {"distlm.version": __version__, "distlm.state": "running"}
        tags |= {key: redact(value) for key, value in self._request["tags"].items()}
        params = [Param(key, value) for key, value in settings.items() if key not in logged.params]
        self._client.log_batch(self._id, params=params, tags=[RunTag(*tag) for tag in tags.items()])


def _create_database(path: Path) -> None:
    """Build a new store aside and link it into place, as runs that build the same one at once corrupt it."""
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


def _listen(following: threading.Event, ended: threading.Event) -> None:
    for _ in sys.stdin:
        following.set()
    ended.set()
    time.sleep(_ORPHAN_SECONDS)  # with the trainer gone, nobody else would end a call that hangs
    os._exit(1)


def main() -> int:
    request = json.loads(sys.stdin.readline())
    following, ended = threading.Event(), threading.Event()
    threading.Thread(target=_listen, args=(following, ended), daemon=True).start()
    # Only the last fault goes to the trainer. MLflow's own prints would fill the pipe.
    faults, sys.stdout = sys.stdout, sys.stderr
    sender = None
    while True:
        last = ended.is_set()
        try:
            sender = sender or Sender(request)
            if following.is_set():
                sender.send_metrics()
            if last:
                sender.send_ending()
                return 0
        except Exception as error:
            if last:
                print(error, file=faults, flush=True)
                return 1
        ended.wait(_POLL_SECONDS)


if __name__ == "__main__":
    os._exit(main())
