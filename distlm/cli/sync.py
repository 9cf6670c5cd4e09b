from typing import Annotated

import typer

from distlm.cli.arguments import Cfg, ConfigDir, ConfigName, Resolve, load_or_show, split_arguments
from distlm.errors import UserError


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN [KEY=VALUE]...", help="A run or a sweep, and tracking.* settings."),
    ] = None,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    resolve: Resolve = False,
) -> None:
    """Send MLflow whatever it lacks of a run.

    \b
    Example:
      distlm sync runs/first tracking.uri=http://mlflow.example:5000
    """
    from distlm.config.compose import Settings
    from distlm.config.schema import SyncConfig
    from distlm.storage import Folder
    from distlm.tracking.mirror import how_to_open
    from distlm.tracking.sync import sync

    paths, overrides = split_arguments(arguments)
    config = load_or_show(Settings(SyncConfig, overrides, config_dir, config_name), cfg, resolve)
    if len(paths) != 1:
        raise UserError("give one run folder: distlm sync RUN")
    folder = Folder(paths[0])
    tracking, rows = sync(folder, config.tracking)
    print(f"{folder}: sent {rows:,} missing rows of metrics")
    print(f"MLflow: {how_to_open(folder, tracking)}")
