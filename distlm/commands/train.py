"""`distlm train` starts or resumes one run, or with `-m` a sweep of runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from distlm.commands.runs import Report, report_folder, write_report
from distlm.config.compose import Settings
from distlm.config.schema import TrainConfig
from distlm.store.folder import MANIFEST, Folder
from distlm.studies.sweep import Sweep
from distlm.tracking.mirror import how_to_open, mirrored_ids, send_measured
from distlm.training.request import Request
from distlm.training.run import train_run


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


def train(request: Request, started: float | None = None) -> TrainResult:
    """Train what `fill_in` has made of the settings. A budget counts from `started`, a monotonic time."""
    status, run = train_run(request, started), Folder(str(request.config.run))
    return TrainResult(run, status, how_to_open(run, request.config.tracking))


def train_sweep(points: Sequence[tuple[list[str], Settings[TrainConfig]]]) -> SweepResult:
    """Train every point from `Settings.sweep` and compare the runs. One that fails does not stop the rest."""
    sweep = Sweep.of(points)
    tracking, results = sweep.tracking, report_folder(sweep.folder, "--run")
    failures = sweep.execute()
    runs = [each.run for each in sweep.trainings.values() if each.run.exists(MANIFEST)]
    report = write_report(runs, results) if runs else None
    if report and tracking.enabled and mirrored_ids(sweep.folder):
        send_measured(sweep.folder, tracking, sweep.folder)
    return SweepResult(len(sweep.trainings), failures, report, how_to_open(sweep.folder, tracking))
