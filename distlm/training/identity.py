"""A run's data and settings are recorded and checked, so that a resume cannot become another experiment."""

import posixpath
from dataclasses import asdict
from typing import Any, NoReturn

from distlm.config.compose import to_yaml, without_credentials
from distlm.config.schema import ParallelConfig, TrainConfig, as_typed, dotted
from distlm.corpus.dataset import Dataset
from distlm.errors import UserError
from distlm.model_folder import BEST, CHECKPOINTS, committed_checkpoints
from distlm.network.stored import StoredNetwork
from distlm.runs import run_folder
from distlm.store.folder import MANIFEST, Folder, redact
from distlm.store.manifests import FORMATS
from distlm.store.shapes import check_shape
from distlm.training.schedule import epochs_of
from distlm.training.warm_start import shape_needed

LENGTHS = "train.epochs", "train.tokens", "train.budget"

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
    *LENGTHS,
    "train.max_steps",
    "train.max_time",
    "train.log_every",
)


def check_run(run: Folder, config: TrainConfig, data: Dataset) -> bool:
    """Refuse a folder that holds anything but this run. Return whether the run has finished.

    Under `train.budget`, `config` must have the length that `budget.with_measured_length` gives it.
    """
    if not run.exists(MANIFEST):
        for name in (BEST, CHECKPOINTS, run_folder.CONFIG, run_folder.METRICS):
            if run.exists(name):
                raise UserError(f"{run} is not a run folder, and already holds {name}; choose another --run")
        return False
    if run.kind() == "sweep":
        raise UserError(f"{run} is a sweep; add -m and its settings, or name one of the runs in it")
    manifest, status = run.manifest(run_folder.KIND), run_folder.read_status(run)
    if not has_saved(run):
        return False  # Any settings may be used.
    epochs = epochs_of(config, data.tokens("train"))
    finished = status["state"] == "finished" and epochs == manifest["epochs"]

    def refuse(reason: str) -> NoReturn:
        raise UserError(f"{reason}, or {_new_run(run, config, data)}")

    if status.get("checkpoint") and not finished and not committed_checkpoints(run):
        refuse(f"{run} has lost its checkpoints; restore them")
    if manifest["data_fingerprint"] != data.fingerprint:
        refuse(f"data differs from what {run} was trained on; give that data to resume")
    now = fixed_settings(config)
    for key, before in as_of_today(manifest["settings"]).items():
        if key not in now:
            raise UserError(f"{run} has the setting {key}, from a newer distlm; upgrade distlm")
        if now[key] != before:
            was = f"{key} was {as_typed(before)} in {run} and cannot become {as_typed(now[key])}"
            refuse(f"{was}; leave it out to resume")
    if config.train.budget and not manifest.get("measured"):
        refuse(
            f"{run} began without train.budget; leave it out to resume, lengthen the run with train.tokens"
        )
    if epochs < (before := (status.get("checkpoint") or manifest)["epochs"]):
        key = "budget" if config.train.budget else "tokens" if config.train.tokens else "epochs"
        length = (
            f"{before} epochs"
            if key == "epochs" and before % 1 == 0
            else f"{round(before * data.tokens('train')):,} tokens"
        )
        refuse(f"train.{key} would shorten {run}, whose {length} can only rise; leave it out to resume")
    return finished


def has_saved(run: Folder) -> bool:
    """Say whether a run folder has, or has had, any weights."""
    had_checkpoint = committed_checkpoints(run) or run_folder.read_status(run).get("checkpoint")
    return bool(had_checkpoint) or run.exists(f"{BEST}/{MANIFEST}")


def _new_run(run: Folder, config: TrainConfig, data: Dataset) -> str:
    """Advise a new run, from the old one's weights only if that would work."""
    try:
        stored = StoredNetwork.find(run)
    except UserError:
        return "use a new --run"
    if shape_needed(stored, config) or config.train.init_features:
        return "use a new --run, which starts from fresh weights"
    cure = f"carry its weights over to a new --run with train.init_from={run}"
    is_same = stored.manifest["vocab_fingerprint"] == data.vocab_fingerprint
    return cure if is_same else f"prepare the text with vocab.source={run} and {cure}"


def describe_run(run: Folder, config: TrainConfig, asked: TrainConfig, data: Dataset, **notes: Any) -> None:
    """Write the manifest and config. `config` has the actual layout and length, and `asked` the user's."""
    manifest = {
        "kind": run_folder.KIND,
        "format": FORMATS[run_folder.KIND],
        "data": [redact(folder.location) for folder in data.folders],
        "data_fingerprint": data.fingerprint,
        "vocab_size": data.vocab_size,
        "epochs": epochs_of(config, data.tokens("train")),
        "parallel": asdict(asked.parallel),
        "tokens": asked.train.tokens,
        "settings": fixed_settings(config),
    }
    run.put_json(MANIFEST, manifest | notes)
    run.put(run_folder.CONFIG, to_yaml(asdict(config)).encode())


def asked_settings(run: Folder) -> dict[str, Any]:
    """Return the settings of a run's latest call by dotted key, without the layout and length it derived."""
    manifest, stored = run.manifest(run_folder.KIND), run_folder.read_config(run)
    check_shape(manifest["parallel"], ParallelConfig, run / MANIFEST, "parallel")
    tags = stored["tracking"].pop("tags")
    asked = dotted(stored | {"parallel": manifest["parallel"]}) | {"train.tokens": manifest.get("tokens")}
    return dotted(asdict(TrainConfig())) | asked | {"tracking.tags": tags}


def fixed_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the settings that decide the result, by dotted key."""
    settings = dotted(without_credentials(asdict(config)))
    for key in ("train.init_from", "train.init_features"):
        settings[key] = settings[key] and posixpath.normpath(settings[key])
    return {key: value for key, value in settings.items() if not key.startswith(_FREE_TO_CHANGE)}


def as_of_today(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in the settings that an older run lacks. A new setting's default must keep the old behaviour."""
    return fixed_settings(TrainConfig()) | stored
