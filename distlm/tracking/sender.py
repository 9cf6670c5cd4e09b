"""This process writes to MLflow what it takes to compare runs: settings, data, metrics, reports and models.

`mirror` starts it, and sends it a request on stdin.
"""

import json
import logging
import os
import re
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag

from distlm.config.schema import as_typed
from distlm.data.vocabulary import Vocabulary
from distlm.scoring.evaluation import read_evaluations
from distlm.store.folder import Folder, redact
from distlm.store.model_folder import StoredModel
from distlm.store.run_folder import KIND, REPORT, STATUS, read_config, read_metrics
from distlm.tables import dotted
from distlm.tracking.mirror import PARENT_TAG, WARNING
from distlm.tracking.packaging import log_mlflow_model
from distlm.tracking.store import TrackedRun, TrackingStore

_POLL_SECONDS = 5.0
_ORPHAN_SECONDS = 60.0
_BATCH = 1000
_BEST = "best_valid_perplexity"
_ROW_KINDS = ("loss", "valid_perplexity")
_SHOWN = re.compile(
    r"(report|results)\.(csv|json)|(curves-by-(tokens|time)|frontier|settings|scaling(-law)?|throughput)\.png"
)
_LONGEST_VALUE = 500

Request = dict[str, Any]


class RunSender:
    """This copies a run folder to MLflow as the folder grows."""

    def __init__(self, request: Request) -> None:
        self._attempt, self._run, self.offset = request.get("attempt"), Folder(request["folder"]), 0
        self._tracked = TrackingStore(request["uri"], request["experiment"]).run_of(
            self._run, request["name"]
        )
        if self._attempt:
            self._tracked.set_state("running")
        manifest = self._run.manifest(KIND)
        self._tracked.describe(_run_settings(read_config(self._run), manifest), request["tags"])
        _log_data(self._tracked, manifest)
        history = partial(self._tracked.client.get_metric_history, self._tracked.id)
        self._sent = {(kind, metric.step) for kind in _ROW_KINDS for metric in history(kind)}

    def send_new_rows(self) -> int:
        """Send the rows that MLflow lacks, and return how many there were."""
        rows, offset = read_metrics(self._run, self.offset)
        keyed = {(kind, row["step"]): row for row in rows for kind in _ROW_KINDS if kind in row}
        missing = [key for key in keyed if key not in self._sent]
        batch_rows = _BATCH // max(map(len, rows), default=1)
        for start in range(0, len(missing), batch_rows):
            keys = missing[start : start + batch_rows]
            self._tracked.log_metrics(
                (name, value, step)
                for kind, step in keys
                for name, value in keyed[kind, step].items()
                if name != "step"
            )
            self._sent.update(keys)
        self.offset = offset
        return len(missing)

    def send_final_state(self) -> None:
        status = self._run.get_json(STATUS)
        if self._attempt not in (None, status["writer"]["attempt"]):
            return  # A later attempt's mirror now reports the run's state.
        if best := status.get("best"):
            self._tracked.log_changed({_BEST: best["valid_perplexity"]}, best["step"])
        _log_evaluations(self._tracked, self._run)
        self._tracked.set_state("failed" if status["state"] == "running" else status["state"])

    def send_model(self, register_as: str | None) -> None:
        """Send a finished run's model. A tag records that it was sent, so it is never sent twice."""
        if self._run.get_json(STATUS)["state"] != "finished":
            return
        model, tracked = StoredModel.find(self._run), self._tracked
        tag = f"distlm.model.step-{model.manifest['step']}"
        if not (uri := tracked.client.get_run(tracked.id).data.tags.get(tag)):
            copy_to = partial(model.copy_to, vocabulary=Vocabulary.of_model(model).stored())
            uri = log_mlflow_model(copy_to, tracked.client.tracking_uri, tracked.id)
            tracked.set_tag(tag, uri)
        if register_as:
            tracked.register(register_as, uri)


def send_run(request: Request) -> int:
    sender = RunSender(request)
    sent = sender.send_new_rows()
    sender.send_final_state()
    if request["log_model"]:
        sender.send_model(request["register_as"])
    return sent


def follow_run(request: Request) -> None:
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


def send_group(request: Request) -> None:
    """Send a parent run, with a child run for each of its results."""
    store, folder = TrackingStore(request["uri"], request["experiment"]), Folder(request["folder"])
    parent, is_sweep = store.run_of(folder, request["name"]), folder.kind() == "sweep"
    parent.describe(_sweep_settings(folder) if is_sweep else request["settings"], request["tags"])
    for result in request["results"]:
        child = store.run_of(folder, result["name"], result["key"])
        child.describe(result["settings"], request["tags"] | {PARENT_TAG: parent.id})
        child.log_changed(result["metrics"])
        child.set_state(result["state"])
    parent.set_state(request["state"])
    if request["shown"]:
        send_measured(request)


def send_measured(request: Request) -> None:
    """Add evaluations and a report to runs that the store has, and leave their states alone."""
    store, folder = TrackingStore(request["uri"], request["experiment"]), Folder(request["folder"])
    is_sweep = folder.kind() == "sweep"
    for run in [folder / name for name in folder.manifest("sweep")["points"]] if is_sweep else [folder]:
        if tracked := store.known_run(run):
            _log_evaluations(tracked, run)
    if not (parent := store.known_run(folder)):
        raise LookupError(f"it has no run for {folder}")
    if is_sweep:
        _log_best_point(parent, folder)
    if request["shown"]:
        _log_report(parent, Folder(request["shown"]))


def _run_settings(config: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a run's settings, with the values that it derived in place of those that were left out."""
    del config["tracking"]
    data = {"data.fingerprint": manifest["data_fingerprint"], "data.vocab_size": manifest["vocab_size"]}
    return {**dotted(config), "recipe": manifest["recipe"], **data, **manifest.get("derived", {})}


def _sweep_settings(sweep: Folder) -> dict[str, Any]:
    """Return the settings of a sweep's points, with a list of values for each that varies."""
    points = list(sweep.manifest("sweep")["points"].values())
    settings: dict[str, Any] = {"points": len(points)}
    for key in {key for point in points for key in point if not key.startswith(("tracking.", "run"))}:
        values = dict.fromkeys(as_typed(point.get(key)) for point in points)
        settings["data.fingerprint" if key == "data" else key] = ",".join(values)[:_LONGEST_VALUE]
    return settings


def _log_data(tracked: TrackedRun, manifest: dict[str, Any]) -> None:
    if places := manifest["data"]:
        name = "+".join(place.partition("?")[0].rstrip("/").rpartition("/")[2] for place in places)
        profile = {"tokens": manifest["derived"]["data.tokens"], "vocab_size": manifest["vocab_size"]}
        kind = places[0].partition("://")[0] if "://" in places[0] else "local"
        source = json.dumps({"uri": places[0]})
        data = Dataset(
            name[:_LONGEST_VALUE], manifest["data_fingerprint"], kind, source, profile=json.dumps(profile)
        )
        tags = [InputTag("mlflow.data.context", "training")]
        tracked.client.log_inputs(tracked.id, [DatasetInput(data, tags)])


def _log_evaluations(tracked: TrackedRun, run: Folder) -> None:
    latest = {f"eval_{found['name']}_perplexity": found for found in read_evaluations(run)}
    for name, found in latest.items():
        tracked.log_changed({name: found["perplexity"]}, found["step"])


def _log_report(tracked: TrackedRun, folder: Folder) -> None:
    """Log the tables and plots of a report or a benchmark as artifacts."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in filter(_SHOWN.fullmatch, folder.names()):
            Path(scratch, name).write_bytes(folder.get(name))
        try:
            tracked.client.log_artifacts(tracked.id, scratch)
        except Exception as error:  # The artifacts may lie in a store that this client cannot reach.
            tracked.set_tag("distlm.artifacts_error", redact(str(error))[:_LONGEST_VALUE])


def _log_best_point(tracked: TrackedRun, sweep: Folder) -> None:
    """Give a sweep's parent run the results of its best point, if the points can be ranked together."""
    comparisons = sweep.get_json(REPORT) if sweep.is_file(REPORT) else []
    if len(comparisons) == 1 and (runs := [row for row in comparisons[0]["rows"] if "runs" in row]):
        best = runs[0]
        names = {"valid_perplexity": _BEST, "test_perplexity": "eval_test_perplexity"}
        tracked.log_changed({name: best[key] for key, name in names.items() if key in best})
        words = " ".join(f"{key}={as_typed(best[key])}" for key in comparisons[0]["varied"])
        tracked.set_tag("distlm.best_point", words[:_LONGEST_VALUE])


def main() -> int:
    request = json.loads(sys.stdin.readline())
    answers, sys.stdout = sys.stdout, sys.stderr  # MLflow's own output would fill the pipe.
    logging.getLogger("distlm").addHandler(warnings := logging.StreamHandler(answers))
    warnings.setFormatter(logging.Formatter(f"{WARNING}%(message)s"))
    actions = {"follow": follow_run, "run": send_run, "group": send_group, "measured": send_measured}
    try:
        sent = actions[request["action"]](request)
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
