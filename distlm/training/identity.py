"""A run's data and settings are recorded and checked, so that a resume cannot become another experiment."""

import logging
import posixpath
from dataclasses import asdict
from typing import Any, NoReturn

from distlm.config.compose import to_yaml, without_credentials
from distlm.config.schema import TrainConfig, as_typed, with_values
from distlm.config.values import check
from distlm.data.dataset import Dataset
from distlm.errors import DamagedError, UserError
from distlm.model.network import Size
from distlm.model.stored import StoredNetwork
from distlm.step.schedule import Schedule, epochs_of
from distlm.store import run_folder
from distlm.store.folder import MANIFEST, Folder, redact
from distlm.store.manifests import FORMATS
from distlm.store.model_folder import BEST, committed_checkpoints
from distlm.store.validation import check_shape
from distlm.tables import dotted
from distlm.training.warm_start import shape_needed

LENGTHS = "train.epochs", "train.tokens", "train.budget"

RATE = "optimizer.lr"
"""A resume may lower this, to get past a divergence."""
FREE_TO_CHANGE = (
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

log = logging.getLogger(__name__)


def check_run(run: Folder, config: TrainConfig, data: Dataset) -> bool:
    """Refuse a folder that holds anything but this run. Return whether the run has finished.

    Under `train.budget`, `config` must have the length that `budget.with_measured_length` gives it.
    """
    if not run.exists(MANIFEST):
        if name := run_folder.taken_name(run):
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
    stored = asked_settings(run)
    for key, now in fixed_settings(config).items():
        is_lowered = (
            key == RATE and not finished and _rate_of(config, data) < _rate_of(stored_config(run), data)
        )
        if now != stored[key] and not is_lowered:
            was = f"{key} was {as_typed(stored[key])} in {run} and cannot become {as_typed(now)}"
            refuse(f"{was}; leave it out to resume")
    if config.train.budget and not manifest["measured"]:
        refuse(
            f"{run} began without train.budget; leave it out to resume, lengthen the run with train.tokens"
        )
    if epochs < (before := (status.get("checkpoint") or manifest)["epochs"]):
        key = "budget" if config.train.budget else "tokens" if config.train.tokens else "epochs"
        if key == "epochs" and before % 1 == 0:
            length = f"{before} epochs"
        else:
            length = f"{round(before * data.tokens('train')):,} tokens"
        refuse(f"train.{key} would shorten {run}, whose {length} can only rise; leave it out to resume")
    return finished


def _rate_of(config: TrainConfig, data: Dataset) -> float:
    return Schedule(config, data.tokens("train")).lr


def has_saved(run: Folder) -> bool:
    """Say whether a run folder has, or has had, any weights."""
    had_checkpoint = committed_checkpoints(run) or run_folder.read_status(run).get("checkpoint")
    return bool(had_checkpoint) or run.exists(f"{BEST}/{MANIFEST}")


def has_trained_on(run: Folder, data: Dataset) -> bool:
    is_saved = run.kind() == run_folder.KIND and has_saved(run)
    return is_saved and run.manifest(run_folder.KIND)["data_fingerprint"] == data.fingerprint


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
    schedule = Schedule(config, data.tokens("train"))
    manifest = {
        "kind": run_folder.KIND,
        "format": FORMATS[run_folder.KIND],
        "data": [redact(folder.location) for folder in data.folders],
        "data_fingerprint": data.fingerprint,
        "vocab_size": data.vocab_size,
        "epochs": epochs_of(config, data.tokens("train")),
        "settings": _all_settings(asked),
        "changes": _changes(run, asked, data),
        "held_out_fingerprint": data.held_out_fingerprint,
        "derived": {
            "optimizer.lr": schedule.lr,
            "optimizer.weight_decay": schedule.weight_decay,
            "parameters": Size(config, data.counts()).parameters,
            "data.tokens": data.tokens("train"),
        },
    }
    run.put_json(MANIFEST, manifest | notes)
    run.put(run_folder.CONFIG, to_yaml(asdict(config)).encode())


def _changes(run: Folder, config: TrainConfig, data: Dataset) -> list[dict[str, Any]]:
    """Return the run's record of lowered rates, with the one that `config` makes, if it makes one."""
    if not (run.exists(MANIFEST) and has_saved(run)):
        return []
    changes = list(run.manifest(run_folder.KIND)["changes"])
    if (now := _rate_of(config, data)) != (before := _rate_of(stored_config(run), data)):
        step = (run_folder.read_status(run).get("checkpoint") or {"step": 0})["step"]
        log.info("lowering %s from %g to %g after step %s", RATE, before, now, f"{step:,}")
        changes.append({"step": step, "key": RATE, "from": before, "to": now})
    return changes


def stored_config(run: Folder) -> TrainConfig:
    """Return the settings of a run's latest call, without the layout and length that it derived."""
    stored, today = run.manifest(run_folder.KIND)["settings"], TrainConfig()
    if unknown := stored.keys() - _all_settings(today).keys():
        raise UserError(f"{run} has the setting {min(unknown)}, from a newer distlm; upgrade distlm")
    if missing := fixed_settings(today).keys() - stored.keys():
        raise DamagedError(f"{run / MANIFEST} is damaged: it lacks {min(missing)}; restore it")
    config = with_values(today, stored)
    check_shape(asdict(config), TrainConfig, run / MANIFEST, "settings")
    check(config, f"{run / MANIFEST} is damaged: ", combinations=False)
    return config


def asked_settings(run: Folder) -> dict[str, Any]:
    return _all_settings(stored_config(run))


def fixed_settings(config: TrainConfig) -> dict[str, Any]:
    """Return the settings that decide the result, by dotted key."""
    return {key: value for key, value in _all_settings(config).items() if not key.startswith(FREE_TO_CHANGE)}


def _all_settings(config: TrainConfig) -> dict[str, Any]:
    """Return every setting by dotted key. The tags stay together, because their keys may hold dots."""
    nested = without_credentials(asdict(config))
    settings = {"tracking.tags": nested["tracking"].pop("tags")} | dotted(nested)
    for key in ("train.init_from", "train.init_features"):
        settings[key] = settings[key] and posixpath.normpath(settings[key])
    return settings
