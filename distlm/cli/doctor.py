from typing import Annotated

import typer

from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError


@takes_settings("[DATA]...", "Prepared data, and settings as for train.")
def command(
    line: CommandLine,
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="The folder that the run will use.")
    ] = None,
) -> None:
    """Check that a cluster can take a run, without training.

    \b
    Example:
      distlm doctor /shared/data --run /shared/runs/first ray.address=auto parallel.vocab=8
    """
    from distlm.config.schema import TrainConfig
    from distlm.store.folder import redact

    config = line.settings(TrainConfig, data=line.paths, run=run).load()

    from distlm.commands.doctor import examine

    found: dict[str, None] = {}
    for name, where, faults in examine(config):
        print(f"{'FAILED' if faults else 'ok':8}{name:13}{where}", flush=True)
        for fault in faults:
            print(f"{'':8}{redact(fault)}", flush=True)
        found |= dict.fromkeys(faults)
    if not config.data or not config.run:
        print("Give DATA and --run to check storage too.")
    if found:
        first, others = next(iter(found)), len(found) - 1
        raise UserError(first + (f" (and {others} more, above)" if others else ""))
