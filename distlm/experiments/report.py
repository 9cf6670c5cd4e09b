"""Runs side by side: the settings in which they differ, and their results averaged over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
import yaml

from distlm.config.schema import TrainConfig, dotted
from distlm.errors import UserError
from distlm.experiments.plots import Curve
from distlm.runs import run_folder
from distlm.store.folder import MANIFEST, Folder
from distlm.tables import Column, Row

_BESIDE_THE_POINT = (
    "seed",
    "run",
    "data",
    "tracking.",
    "ray.",
    "checkpoint.",
    "train.max_",
    "train.log_every",
)

RESULTS = [
    Column("runs", "runs", "d"),
    Column("state", "state"),
    Column("valid_perplexity", "valid perplexity", ".2f"),
    Column("valid_perplexity_std", "sd", ".2f"),
    Column("tokens_per_second", "tokens/s", ",.0f"),
    Column("train_seconds", "train seconds", ",.0f"),
]


@dataclass
class Comparison:
    """Runs whose perplexities measure the same thing: those on one vocabulary and one validation split."""

    title: str
    keys: list[str]
    rows: list[Row]
    """Best first."""
    curves: list[Curve]


class _Run:
    def __init__(self, folder: Folder) -> None:
        manifest = folder.manifest(run_folder.KIND)
        # A layout that was left to distlm is no difference between two runs.
        config = dotted(yaml.safe_load(folder.get(run_folder.CONFIG)) | {"parallel": manifest["parallel"]})
        self.name, self.data = str(folder), " with ".join(TrainConfig(data=config["data"]).data_paths)
        self.task = manifest["data_fingerprint"], manifest["vocab_size"]
        self.settings = {key: value for key, value in config.items() if not key.startswith(_BESIDE_THE_POINT)}
        self.state = run_folder.read_status(folder)["state"]
        rows, _ = run_folder.read_metrics(folder)
        self.scores = {row["step"]: row["valid_perplexity"] for row in rows if "valid_perplexity" in row}
        self._progress = np.array(
            [
                (0, 0, 0),
                *((row["step"], row["tokens"], row["train_seconds"]) for row in rows if "loss" in row),
            ]
        )
        _, self.tokens, self.seconds = self._progress[-1].tolist()

    def reached(self, step: int, column: int) -> float:
        """Tokens (1) or seconds (2) at a step, which may lie between two rows or after the last."""
        steps, values = self._progress[:, 0], self._progress[:, column]
        return float(
            np.interp(step, steps, values) if step <= steps[-1] else values[-1] * step / max(steps[-1], 1)
        )


def compare(folders: Sequence[Folder]) -> list[Comparison]:
    found = {each.location: each for folder in folders for each in _run_folders(folder)}
    tasks = defaultdict(list)
    for run in map(_Run, found.values()):
        tasks[run.task].append(run)
    return [_comparison(runs) for runs in tasks.values()]


def _run_folders(folder: Folder) -> Iterator[Folder]:
    """A run folder itself, or the runs directly inside a folder."""
    inside = [folder / name for name in folder.names()] if folder.is_folder() else []
    runs = [
        each
        for each in (folder, *inside)
        if each.is_folder() and each.is_file(MANIFEST) and each.kind() == run_folder.KIND
    ]
    if not runs:
        reason = "is not a run folder, and holds none" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {reason}; give run folders, or a sweep's folder")
    yield from runs


def _comparison(runs: list[_Run]) -> Comparison:
    every_key = dict.fromkeys(key for run in runs for key in run.settings)
    keys = [
        key for key in every_key if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)
    ]
    # A run that stopped short is not averaged with the seeds that finished.
    groups: dict[tuple[Any, ...], list[_Run]] = defaultdict(list)
    for run in runs:
        groups[run.state, *(run.settings.get(key) for key in keys)].append(run)
    ranked = sorted(
        ((_row(group, keys), group) for group in groups.values()),
        key=lambda pair: pair[0].get("valid_perplexity", math.inf),
    )
    curves = [curve for row, group in ranked if (curve := _curve(group, row, keys))]
    fingerprint, vocab_size = runs[0].task
    return Comparison(
        f"{runs[0].data} ({fingerprint[:6]}), V={vocab_size:,}", keys, [row for row, _ in ranked], curves
    )


def _row(seeds: list[_Run], keys: list[str]) -> Row:
    row: Row = {key: seeds[0].settings.get(key) for key in keys}
    row = {key: "null" if value is None else value for key, value in row.items()}
    row |= {"runs": len(seeds), "state": seeds[0].state}
    if scores := [min(run.scores.values()) for run in seeds if run.scores]:
        row |= {
            "valid_perplexity": fmean(scores),
            "valid_perplexity_std": stdev(scores) if scores[1:] else None,
        }
    if timed := [run for run in seeds if run.seconds]:
        row["tokens_per_second"] = fmean(run.tokens / run.seconds for run in timed)
        row["train_seconds"] = fmean(run.seconds for run in timed)
    return row | {"folders": " ".join(run.name for run in seeds)}


def _curve(seeds: list[_Run], row: Row, keys: list[str]) -> Curve | None:
    """The mean over the seeds, as far as all of them got."""
    steps = sorted(set.intersection(*(set(run.scores) for run in seeds)))
    label = ", ".join(f"{key}={row[key]}" for key in keys) or seeds[0].name
    label += "" if row["state"] == "finished" else f" ({row['state']})"
    tokens, seconds = (
        [fmean(run.reached(step, column) for run in seeds) for step in steps] for column in (1, 2)
    )
    return (
        Curve(label, tokens, seconds, [fmean(run.scores[step] for run in seeds) for step in steps])
        if steps
        else None
    )
