from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError


@takes_settings("RUN", "A run or a sweep, and tracking.* settings.")
def command(line: CommandLine) -> None:
    """Send MLflow whatever it lacks of a run.

    \b
    Example:
      distlm sync runs/first tracking.uri=http://mlflow.example:5000
    """
    from distlm.config.schema import SyncConfig
    from distlm.runs.mirror import how_to_open
    from distlm.runs.sync import sync
    from distlm.store.folder import Folder

    config = line.settings(SyncConfig).load()
    if len(line.paths) != 1:
        raise UserError("give one run folder: distlm sync RUN")
    folder = Folder(line.paths[0])
    tracking, rows = sync(folder, config.tracking)
    print(f"{folder}: sent {rows:,} missing rows of metrics")
    print(f"MLflow: {how_to_open(folder, tracking)}")
