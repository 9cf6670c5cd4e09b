from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.arguments import (
    Cfg,
    ConfigDir,
    ConfigName,
    Resolve,
    data_literal,
    load_or_show,
    split_arguments,
)
from distlm.cli.report import report
from distlm.cli.status import headline
from distlm.errors import DistlmError

if TYPE_CHECKING:
    from distlm.config.schema import TrainConfig


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="DATA... [KEY=VALUE]...", help="Prepared data, and settings."),
    ] = None,
    run: Annotated[str | None, typer.Option("--run", metavar="RUN", help="The folder for this run.")] = None,
    multirun: Annotated[
        bool, typer.Option("--multirun", "-m", help="Sweep KEY=A,B and KEY=range(N): a run in RUN for each.")
    ] = False,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    resolve: Resolve = False,
) -> None:
    """Train a model. The same command again resumes it.

    \b
    Example:
      distlm train data/corpus --run runs/first model=mlp9 parallel.vocab=2
      distlm train -m data/corpus --run runs/sweep model.hidden=50,100 "seed=range(3)"
    """
    from distlm.config.compose import Settings
    from distlm.config.schema import TrainConfig

    paths, overrides = split_arguments(arguments)
    literals = {"data": data_literal(paths), "run": run}
    settings = Settings(TrainConfig, overrides, config_dir, config_name, literals)
    if multirun and cfg is None:
        return _sweep(settings.sweep())
    config = load_or_show(settings, cfg, resolve)

    from distlm.runtime.driver import train
    from distlm.storage import Folder
    from distlm.tracking.mirror import how_to_open

    status = train(config)
    folder = Folder(str(config.run))
    print(headline(folder, status))
    if where := how_to_open(folder, config.tracking):
        print(f"MLflow: {where}")


def _sweep(points: "list[tuple[list[str], TrainConfig]]") -> None:
    from distlm.experiments.sweep import Sweep
    from distlm.tracking.mirror import how_to_open

    sweep = Sweep(points)
    failures = sweep.carry_out()
    if runs := [each.run for each in sweep.trainings.values() if each.run.exists()]:
        report(runs, sweep.folder)
    if where := how_to_open(sweep.folder, points[0][1].tracking):
        print(f"MLflow: {where}")
    if failures:
        raise DistlmError(f"{len(failures)} of {len(sweep.trainings)} points failed: {'; '.join(failures)}")
