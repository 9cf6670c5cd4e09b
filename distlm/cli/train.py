from typing import Annotated

import typer

from distlm.cli.arguments import Cfg, ConfigDir, ConfigName, Resolve, load_or_show, split_arguments
from distlm.cli.status import headline
from distlm.errors import UserError


def command(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="DATA [KEY=VALUE]...", help="Prepared data, and settings.")
    ] = None,
    run: Annotated[str | None, typer.Option("--run", metavar="RUN", help="The folder for this run.")] = None,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    resolve: Resolve = False,
) -> None:
    """Train a model. The same command again resumes it.

    \b
    Example:
      distlm train data/corpus --run runs/first model=mlp9 parallel.vocab=2
    """
    from distlm.config.compose import Settings
    from distlm.config.schema import TrainConfig

    paths, overrides = split_arguments(arguments)
    if len(paths) > 1:
        raise UserError(
            f"train takes one DATA folder, and {paths[1]} is neither that nor a KEY=VALUE setting"
        )
    literals = {"data": paths[0] if paths else None, "run": run}
    config = load_or_show(Settings(TrainConfig, overrides, config_dir, config_name, literals), cfg, resolve)

    from distlm.runtime.driver import train
    from distlm.storage import Folder
    from distlm.tracking.mirror import how_to_open

    status = train(config)
    folder = Folder(str(config.run))
    print(headline(folder, status))
    if where := how_to_open(folder, config.tracking):
        print(f"MLflow: {where}")
