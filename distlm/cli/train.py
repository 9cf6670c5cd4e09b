from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.report import report
from distlm.cli.settings import CommandLine, takes_settings
from distlm.cli.status import headline
from distlm.errors import DistlmError

if TYPE_CHECKING:
    from distlm.config.schema import TrainConfig


@takes_settings("DATA...", "Prepared data, and settings.")
def command(
    line: CommandLine,
    run: Annotated[str | None, typer.Option("--run", metavar="RUN", help="The folder for this run.")] = None,
    multirun: Annotated[
        bool, typer.Option("--multirun", "-m", help="Sweep KEY=A,B and KEY=range(N): a run in RUN for each.")
    ] = False,
) -> None:
    """Train a model. The same command again resumes it.

    \b
    Example:
      distlm train data/corpus --run runs/first model=mlp9 parallel.vocab=2
      distlm train -m data/corpus --run runs/sweep model.hidden=50,100 "seed=range(3)"
    """
    from distlm.config.schema import TrainConfig

    settings = line.settings(TrainConfig, data=line.paths, run=run)
    if multirun:
        return _sweep(settings.sweep())
    config = settings.load()

    from distlm.experiments.run import train
    from distlm.runs.mirror import how_to_open
    from distlm.store.folder import Folder

    status = train(config)
    folder = Folder(str(config.run))
    print(headline(folder, status))
    if where := how_to_open(folder, config.tracking):
        print(f"MLflow: {where}")


def _sweep(points: "list[tuple[list[str], TrainConfig]]") -> None:
    from distlm.experiments.sweep import Sweep
    from distlm.runs.mirror import how_to_open

    sweep = Sweep(points)
    failures = sweep.execute()
    if runs := [each.run for each in sweep.trainings.values() if each.run.exists()]:
        report(runs, sweep.folder)
    if where := how_to_open(sweep.folder, points[0][1].tracking):
        print(f"MLflow: {where}")
    if failures:
        raise DistlmError(f"{len(failures)} of {len(sweep.trainings)} points failed: {'; '.join(failures)}")
