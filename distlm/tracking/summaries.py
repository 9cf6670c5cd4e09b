"""This module gives MLflow what it takes to compare runs: their settings, data, evaluations and reports."""

import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric

from distlm.config.schema import as_typed
from distlm.scoring.evaluations import read_evaluations
from distlm.store.folder import Folder, redact
from distlm.store.run_folder import KIND, REPORT, read_config
from distlm.tables import dotted

_SHOWN = re.compile(
    r"(report|results)\.(csv|json)|(curves-by-(tokens|time)|frontier|settings|scaling(-law)?|throughput)\.png"
)
_LONGEST_VALUE = 500


def run_settings(run: Folder) -> dict[str, Any]:
    """Return a run's settings, with the values that it derived in place of those that were left out."""
    config, manifest = read_config(run), run.manifest(KIND)
    del config["tracking"]
    about = {"recipe": manifest["recipe"], "data.fingerprint": manifest["data_fingerprint"]}
    return (
        dotted(config)
        | about
        | {"data.vocab_size": manifest["vocab_size"]}
        | dict(manifest.get("derived", {}))
    )


def sweep_settings(sweep: Folder) -> dict[str, Any]:
    """Return the settings of a sweep's points, with a list of values for each that varies."""
    points = list(sweep.manifest("sweep")["points"].values())
    keys = {key for point in points for key in point if not key.startswith(("tracking.", "run"))}
    values = {key: dict.fromkeys(as_typed(point.get(key)) for point in points) for key in keys}
    found = {key: ",".join(each)[:_LONGEST_VALUE] for key, each in values.items()}
    return {"data.fingerprint" if key == "data" else key: each for key, each in found.items()} | {
        "points": len(points)
    }


def log_data(client: MlflowClient, run_id: str, run: Folder) -> None:
    manifest = run.manifest(KIND)
    if places := manifest["data"]:
        name = "+".join(place.partition("?")[0].rstrip("/").rpartition("/")[2] for place in places)
        profile = {"tokens": manifest["derived"]["data.tokens"], "vocab_size": manifest["vocab_size"]}
        kind = places[0].partition("://")[0] if "://" in places[0] else "local"
        source = json.dumps({"uri": places[0]})
        data = Dataset(
            name[:_LONGEST_VALUE], manifest["data_fingerprint"], kind, source, profile=json.dumps(profile)
        )
        client.log_inputs(run_id, [DatasetInput(data, [InputTag("mlflow.data.context", "training")])])


def log_changed(client: MlflowClient, run_id: str, metrics: dict[str, tuple[float, int]]) -> None:
    """Log those of some metrics, each a value and a step, that MLflow does not have yet."""
    logged, now = client.get_run(run_id).data.metrics, int(time.time() * 1000)
    changed = [
        Metric(key, value, now, step) for key, (value, step) in metrics.items() if logged.get(key) != value
    ]
    client.log_batch(run_id, metrics=changed)


def log_evaluations(client: MlflowClient, run_id: str, run: Folder) -> None:
    found = read_evaluations(run)
    log_changed(
        client,
        run_id,
        {f"eval_{each['name']}_perplexity": (each["perplexity"], each["step"]) for each in found},
    )


def log_report(client: MlflowClient, run_id: str, folder: Folder) -> None:
    """Log the tables and plots of a report or a benchmark as artifacts."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in filter(_SHOWN.fullmatch, folder.names()):
            Path(scratch, name).write_bytes(folder.get(name))
        try:
            client.log_artifacts(run_id, scratch)
        except Exception as error:  # The artifacts may lie in a store that this client cannot reach.
            client.set_tag(run_id, "distlm.artifacts_error", redact(str(error))[:_LONGEST_VALUE])


def log_best_point(client: MlflowClient, run_id: str, sweep: Folder) -> None:
    """Give a sweep's parent run the results of its best point, if the points can be ranked together."""
    comparisons = sweep.get_json(REPORT) if sweep.is_file(REPORT) else []
    if len(comparisons) == 1 and (runs := [row for row in comparisons[0]["rows"] if "runs" in row]):
        best = runs[0]
        names = {"valid_perplexity": "best_valid_perplexity", "test_perplexity": "eval_test_perplexity"}
        log_changed(client, run_id, {name: (best[key], 0) for key, name in names.items() if key in best})
        words = " ".join(f"{key}={as_typed(best[key])}" for key in comparisons[0]["varied"])
        client.set_tag(run_id, "distlm.best_point", words[:_LONGEST_VALUE])
