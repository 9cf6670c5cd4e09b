"""`distlm train` starts or resumes one run, or with `-m` a sweep of runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from distlm.commands.runs import Report, write_report
from distlm.config.schema import TrainConfig
from distlm.experiments.run import train_run
from distlm.experiments.sweep import Sweep
from distlm.runs.mirror import how_to_open
from distlm.store.folder import Folder


class TrainResult(NamedTuple):
    run: Folder
    status: dict[str, Any]
    mlflow: str | None
    """The address or the command that shows the run in MLflow, if it got there."""


class SweepResult(NamedTuple):
    points: int
    failures: dict[str, str]
    report: Report | None
    mlflow: str | None


def train(config: TrainConfig) -> TrainResult:
    status, run = train_run(config), Folder(str(config.run))
    return TrainResult(run, status, how_to_open(run, config.tracking))


def train_sweep(points: Sequence[tuple[list[str], TrainConfig]]) -> SweepResult:
    """Train every point from `Settings.sweep` and compare the runs. One that fails does not stop the rest."""
    sweep = Sweep(points)
    failures = sweep.execute()
    runs = [each.run for each in sweep.trainings.values() if each.run.exists()]
    report = write_report(runs, sweep.folder) if runs else None
    mlflow = how_to_open(sweep.folder, points[0][1].tracking)
    return SweepResult(len(sweep.trainings), failures, report, mlflow)
