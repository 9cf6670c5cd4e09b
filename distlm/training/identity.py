"""A run's data and settings are recorded and checked, so that a resume cannot become another experiment."""

import posixpath
from dataclasses import asdict
from typing import Any

from distlm.config.compose import to_yaml, without_credentials
from distlm.config.schema import ParallelConfig, TrainConfig, as_typed, dotted
from distlm.corpus.dataset import Dataset
from distlm.errors import UserError
from distlm.model_folder import BEST, CHECKPOINTS, committed_checkpoints
from distlm.runs import run_folder
from distlm.store.folder import FORMATS, MANIFEST, Folder

_FREE_TO_CHANGE = (
    "data",  # The data may move, but its fingerprint may not change.
    "run",
    "device",
    "parallel.",
    "checkpoint.",
    "recovery.",
    "ray.",
    "tracking.",
    "softmax.scratch_mib",
    "train.epochs",
    "train.max_steps",
    "train.max_time",
    "train.log_every",
)
_NEW_RUN = "to carry its weights over, use a new --run with train.init_from="


def check_run(run: Folder, config: TrainConfig, data: Dataset) -> bool:
    """Refuse a folder that holds anything but this run. Return whether the run has finished."""
    if not run.exists(MANIFEST):
        for name in (BEST, CHECKPOINTS, run_folder.CONFIG, run_folder.METRICS):
            if run.exists(name):
                raise UserError(f"{run} is not a run folder, and already holds {name}; choose another --run")
        return False
    manifest = run.manifest(run_folder.KIND)
    status = run_folder.read_status(run)
    finished = status["state"] == "finished" and config.train.epochs == manifest["epochs"]
    if not committed_checkpoints(run):
        if not status.get("checkpoint") and not run.exists(f"{BEST}/{MANIFEST}"):
            return False  # Nothing was saved, so any settings may be used.
        if status.get("checkpoint") and not finished:
            raise UserError(f"{run} has lost its checkpoints; restore them or, {_NEW_RUN}{run}")

    if manifest["data_fingerprint"] != data.fingerprint:
        raise UserError(f"data differs from what {run} was trained on; {_NEW_RUN}{run}")
    now = fixed_settings(config)
    for key, before in as_of_today(manifest["settings"]).items():
        if key not in now:
            raise UserError(f"{run} has the setting {key}, from a newer distlm; upgrade distlm")
        if now[key] != before:
            raise UserError(
                f"{key} was {as_typed(before)} in {run} and cannot become {as_typed(now[key])}; "
                f"{_NEW_RUN}{run}"
            )
    epochs = (status.get("checkpoint") or manifest)["epochs"]
    if config.train.epochs < epochs:
        raise UserError(f"train.epochs was {epochs} in {run} and can only rise; {_NEW_RUN}{run}")
    return finished


def describe_run(run: Folder, config: TrainConfig, asked: ParallelConfig, data: Dataset) -> None:
    """Write the manifest and config. `config` has the actual layout, and `asked` the one the user set."""
    manifest = {
        "kind": run_folder.KIND,
        "format": FORMATS[run_folder.KIND],
        "data_fingerprint": data.fingerprint,
        "vocab_size": data.vocab_size,
        "epochs": config.train.epochs,
        "parallel": asdict(asked),
        "settings": fixed_settings(config),
    }
    run.put_json(MANIFEST, manifest)
    run.put(run_folder.CONFIG, to_yaml(asdict(config)).encode())


def fixed_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the settings that decide the result, by dotted key."""
    settings = dotted(without_credentials(asdict(config)))
    for key in ("train.init_from", "train.init_features"):
        settings[key] = settings[key] and posixpath.normpath(settings[key])
    return {key: value for key, value in settings.items() if not key.startswith(_FREE_TO_CHANGE)}


def as_of_today(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in the settings that an older run lacks. A new setting's default must keep the old behaviour."""
    return fixed_settings(TrainConfig()) | stored
