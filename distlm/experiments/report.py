"""This module compares runs by the settings in which they differ, with their results averaged over seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
import yaml

from distlm.config.schema import TrainConfig, dotted
from distlm.errors import UserError
from distlm.runs import run_folder
from distlm.store.folder import Folder
from distlm.tables import Column, Row

_IGNORED = ("seed", "run", "data", "tracking.", "ray.", "checkpoint.", "train.max_", "train.log_every")
_RESULTS = [
    Column("runs", "runs", "d"),
    Column("state", "state"),
    Column("valid_perplexity", "valid perplexity", ".2f"),
    Column("valid_perplexity_std", "sd", ".2f"),
    Column("tokens_per_second", "tokens/s", ",.0f"),
    Column("train_seconds", "train seconds", ",.0f"),
]


class Curve(NamedTuple):
    label: str
    tokens: list[float]
    seconds: list[float]
    perplexities: list[float]


class Comparison(NamedTuple):
    """Ranks runs, best first. They share a vocabulary and a validation split, so perplexities compare."""

    title: str
    keys: list[str]
    rows: list[Row]
    curves: list[Curve]

    @property
    def columns(self) -> list[Column]:
        return [*(Column(key, key) for key in self.keys), *_RESULTS]


class _Run:
    def __init__(self, folder: Folder) -> None:
        manifest = folder.manifest(run_folder.KIND)
        # The manifest has the layout as it was asked for, so one that distlm chose is not a difference.
        config = dotted(yaml.safe_load(folder.get(run_folder.CONFIG)) | {"parallel": manifest["parallel"]})
        self.name, self.data = str(folder), " with ".join(TrainConfig(data=config["data"]).data_paths)
        self.task = manifest["data_fingerprint"], manifest["vocab_size"]
        self.settings = {key: value for key, value in config.items() if not key.startswith(_IGNORED)}
        self.state = run_folder.read_status(folder)["state"]
        rows, _ = run_folder.read_metrics(folder)
        self.scores = {row["step"]: row["valid_perplexity"] for row in rows if "valid_perplexity" in row}
        progress = [(row["step"], row["tokens"], row["train_seconds"]) for row in rows if "loss" in row]
        self._progress = np.array([(0, 0, 0), *progress])
        _, self.tokens, self.seconds = self._progress[-1].tolist()

    def reached(self, step: int, column: int) -> float:
        """Estimate the tokens (column 1) or seconds (column 2) at a step, which need not have been logged."""
        steps, values = self._progress[:, 0], self._progress[:, column]
        if step <= steps[-1]:
            return float(np.interp(step, steps, values))
        return float(values[-1] * step / max(steps[-1], 1))


def compare(folders: Sequence[Folder]) -> list[Comparison]:
    found = {each.location: each for folder in folders for each in _run_folders(folder)}
    tasks = defaultdict(list)
    for run in map(_Run, found.values()):
        tasks[run.task].append(run)
    return [_comparison(runs) for runs in tasks.values()]


def _run_folders(folder: Folder) -> list[Folder]:
    """Return the folder if it is a run, and the runs directly inside it."""
    inside = [folder / name for name in folder.names()] if folder.is_folder() else []
    candidates = (each for each in (folder, *inside) if each.is_folder())
    runs = [each for each in candidates if each.kind() == run_folder.KIND]
    if not runs:
        reason = "is not a run folder, and holds none" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {reason}; give run folders, or a sweep's folder")
    return runs


def _comparison(runs: list[_Run]) -> Comparison:
    every_key = dict.fromkeys(key for run in runs for key in run.settings)
    first = runs[0]
    keys = [key for key in every_key if any(run.settings.get(key) != first.settings.get(key) for run in runs)]
    # A run that stopped short is not averaged with the seeds that finished.
    groups: dict[tuple[Any, ...], list[_Run]] = defaultdict(list)
    for run in runs:
        groups[run.state, *(run.settings.get(key) for key in keys)].append(run)
    ranked = [(_row(group, keys), group) for group in groups.values()]
    ranked.sort(key=lambda pair: pair[0].get("valid_perplexity", math.inf))
    curves = [curve for row, group in ranked if (curve := _curve(group, row, keys))]
    fingerprint, vocab_size = first.task
    title = f"{first.data} ({fingerprint[:6]}), V={vocab_size:,}"
    return Comparison(title, keys, [row for row, _ in ranked], curves)


def _row(seeds: list[_Run], keys: list[str]) -> Row:
    row: Row = {key: seeds[0].settings.get(key) for key in keys}
    row = {key: "null" if value is None else value for key, value in row.items()}
    row |= {"runs": len(seeds), "state": seeds[0].state}
    if scores := [min(run.scores.values()) for run in seeds if run.scores]:
        row["valid_perplexity"] = fmean(scores)
        row["valid_perplexity_std"] = stdev(scores) if scores[1:] else None
    if timed := [run for run in seeds if run.seconds]:
        row["tokens_per_second"] = fmean(run.tokens / run.seconds for run in timed)
        row["train_seconds"] = fmean(run.seconds for run in timed)
    return row | {"folders": " ".join(run.name for run in seeds)}


def _curve(seeds: list[_Run], row: Row, keys: list[str]) -> Curve | None:
    """Average the learning curves of the seeds, at the steps where all of them were validated."""
    steps = sorted(set.intersection(*(set(run.scores) for run in seeds)))
    label = ", ".join(f"{key}={row[key]}" for key in keys) or seeds[0].name
    label += "" if row["state"] == "finished" else f" ({row['state']})"
    tokens = [fmean(run.reached(step, 1) for run in seeds) for step in steps]
    seconds = [fmean(run.reached(step, 2) for run in seeds) for step in steps]
    perplexities = [fmean(run.scores[step] for run in seeds) for step in steps]
    return Curve(label, tokens, seconds, perplexities) if steps else None
