"""This process writes to MLflow. `mirror` starts it, and sends it requests on stdin."""

import json
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from mlflow.entities import Metric

from distlm.data.vocabulary import Vocabulary
from distlm.store.folder import Folder, redact
from distlm.store.model_folder import StoredModel
from distlm.store.run_folder import STATUS, read_metrics
from distlm.tracking.mirror import PARENT_TAG, WARNING, mirrored_ids
from distlm.tracking.packaging import log_mlflow_model
from distlm.tracking.store import TrackingStore
from distlm.tracking.summaries import (
    log_best_point,
    log_changed,
    log_data,
    log_evaluations,
    log_report,
    run_settings,
    sweep_settings,
)

_POLL_SECONDS = 5.0
_ORPHAN_SECONDS = 60.0
_BATCH = 1000
_BEST = "best_valid_perplexity"
_ROW_KINDS = ("loss", "valid_perplexity")


class RunSender:
    """This copies a run folder to MLflow as the folder grows."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._attempt, self._run, self.offset = request.get("attempt"), Folder(request["folder"]), 0
        self._store = TrackingStore(request["uri"], request["experiment"])
        self._id = self._store.run_of(self._run, request["name"])
        if self._attempt:
            self._store.set_state(self._id, "running")
        self._store.describe(self._id, run_settings(self._run), request["tags"])
        log_data(self._store.client, self._id, self._run)
        history = {kind: self._store.client.get_metric_history(self._id, kind) for kind in _ROW_KINDS}
        self._sent = {(kind, metric.step) for kind, metrics in history.items() for metric in metrics}

    def send_new_rows(self) -> int:
        """Send the rows that MLflow lacks, and return how many there were."""
        rows, offset = read_metrics(self._run, self.offset)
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
            self._store.client.log_batch(self._id, metrics=metrics)
            self._sent.update(keys)
        self.offset = offset
        return len(missing)

    def send_final_state(self) -> None:
        status = self._run.get_json(STATUS)
        if self._attempt not in (None, status["writer"]["attempt"]):
            return  # A later attempt's mirror now reports the run's state.
        if best := status.get("best"):
            log_changed(self._store.client, self._id, {_BEST: (best["valid_perplexity"], best["step"])})
        log_evaluations(self._store.client, self._id, self._run)
        self._store.set_state(self._id, "failed" if status["state"] == "running" else status["state"])

    def send_model(self, register_as: str | None) -> None:
        """Send a finished run's model. A tag records that it was sent, so it is never sent twice."""
        if self._run.get_json(STATUS)["state"] != "finished":
            return
        model, client = StoredModel.find(self._run), self._store.client
        tag = f"distlm.model.step-{model.manifest['step']}"
        if not (uri := client.get_run(self._id).data.tags.get(tag)):
            copy_to = partial(model.copy_to, vocabulary=Vocabulary.of_model(model).stored())
            uri = log_mlflow_model(copy_to, client.tracking_uri, self._id)
            client.set_tag(self._id, tag, uri)
        if register_as:
            self._store.register(register_as, uri, self._id)


def send_group(request: dict[str, Any]) -> None:
    """Send a parent run, with a child run for each of its results."""
    store, folder = TrackingStore(request["uri"], request["experiment"]), Folder(request["folder"])
    parent, is_sweep = store.run_of(folder, request["name"]), folder.kind() == "sweep"
    store.describe(parent, sweep_settings(folder) if is_sweep else request["settings"], request["tags"])
    for result in request["results"]:
        child = store.run_of(folder, result["name"], result["key"])
        store.describe(child, result["settings"], request["tags"] | {PARENT_TAG: parent})
        log_changed(store.client, child, {key: (value, 0) for key, value in result["metrics"].items()})
        store.set_state(child, result["state"])
    store.set_state(parent, request["state"])
    if request["shown"]:
        send_measured(request)


def send_measured(request: dict[str, Any]) -> None:
    """Add evaluations and a report to runs that the store has, and leave their states alone."""
    client, folder = TrackingStore(request["uri"], request["experiment"]).client, Folder(request["folder"])
    key, is_sweep = redact(request["uri"]), folder.kind() == "sweep"
    for run in [folder / name for name in folder.manifest("sweep")["points"]] if is_sweep else [folder]:
        if run_id := mirrored_ids(run).get(key):
            log_evaluations(client, run_id, run)
    if is_sweep:
        log_best_point(client, mirrored_ids(folder)[key], folder)
    if request["shown"]:
        log_report(client, mirrored_ids(folder)[key], Folder(request["shown"]))


def send_run(request: dict[str, Any]) -> int:
    sender = RunSender(request)
    sent = sender.send_new_rows()
    sender.send_final_state()
    if request["log_model"]:
        sender.send_model(request["register_as"])
    return sent


def follow_run(request: dict[str, Any]) -> None:
    """Keep sending until stdin closes. An error is raised only if it persists until then."""
    truncations, ended = list[str](), threading.Event()
    threading.Thread(target=_listen, args=(truncations, ended), daemon=True).start()
    sender, known_truncations = None, 0
    while True:
        last, is_fresh = ended.is_set(), sender is None
        try:
            sender = sender or RunSender(request)
            if known_truncations < len(truncations):
                known_truncations, sender.offset = len(truncations), 0
            if known_truncations:
                sender.send_new_rows()
            if last:
                return sender.send_final_state()
        except Exception:
            if last and is_fresh:
                raise
            sender = None  # A failed call may still have arrived, or the run is deleted, so look it up again.
        ended.wait(_POLL_SECONDS)


def _listen(truncations: list[str], ended: threading.Event) -> None:
    for line in sys.stdin:
        truncations.append(line)
    ended.set()
    time.sleep(_ORPHAN_SECONDS)  # With the trainer gone, nothing else would end a call that hangs.
    os._exit(1)


def main() -> int:
    request = json.loads(sys.stdin.readline())
    answers, sys.stdout = sys.stdout, sys.stderr  # MLflow's own output would fill the pipe.
    logging.getLogger("distlm").addHandler(warnings := logging.StreamHandler(answers))
    warnings.setFormatter(logging.Formatter(f"{WARNING}%(message)s"))
    try:
        kinds = {"results": send_group, "measured": send_measured, "attempt": follow_run, "folder": send_run}
        sent = next(send for key, send in kinds.items() if key in request)(request)
    except Exception as error:
        cause: BaseException = error
        while not isinstance(cause, ConnectionError | TimeoutError) and cause.__context__:
            cause = cause.__context__  # MLflow and its HTTP libraries wrap a lost connection many times.
        print(cause if isinstance(cause, ConnectionError | TimeoutError) else error, file=answers, flush=True)
        return 1
    with suppress(BrokenPipeError):
        print(sent, file=answers, flush=True)
    return 0


if __name__ == "__main__":
    os._exit(main())
