from typing import Annotated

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
from distlm.errors import UserError


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DATA]... [KEY=VALUE]...", help="Prepared data, and settings as for train."),
    ] = None,
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="The folder that the run will use.")
    ] = None,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    resolve: Resolve = False,
) -> None:
    """Check that a cluster can take a run, without training.

    \b
    Example:
      distlm doctor /shared/data --run /shared/runs/first ray.address=auto parallel.vocab=8
    """
    from distlm.config.compose import Settings
    from distlm.config.schema import TrainConfig
    from distlm.storage import redact

    paths, overrides = split_arguments(arguments)
    literals = {"data": data_literal(paths), "run": run}
    config = load_or_show(Settings(TrainConfig, overrides, config_dir, config_name, literals), cfg, resolve)

    from distlm.runtime.doctor import examine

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
