"""The commands that address a cluster: `doctor` and `submit`."""

from functools import partial
from typing import Annotated

from typer import Argument, Context, Exit, Option

from distlm.cli.settings import CommandLine, takes_settings
from distlm.config.schema import TrainConfig
from distlm.config.unused import warn_of_unused
from distlm.errors import UserError
from distlm.tables import printable


@takes_settings("[DATA]...", "Prepared data, and settings as for train.")
def doctor(
    line: CommandLine,
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="The folder that the run will use.")
    ] = None,
) -> None:
    """Check that a cluster can take a run, without training.

    \b
    Example:
      distlm doctor /shared/data --run /shared/runs/first ray.address=auto parallel.vocab=8
    """
    settings = line.settings(TrainConfig, data=line.paths, run=run)
    from distlm.commands.doctor import doctor
    from distlm.store.folder import redact
    from distlm.training.request import fill_in

    config, found = fill_in(settings).config, []
    warn_of_unused(config, settings.typed)
    for name, where, faults in doctor(config):
        print(f"{'FAILED' if faults else 'ok':8}{name:13}{where}", flush=True)
        for fault in faults:
            print(f"{'':8}{printable(redact(fault))}", flush=True)
        found += faults
    if not config.data or not config.run:
        print("Give DATA and --run to check storage too.")
    if found:
        others = len(set(found)) - 1
        raise UserError(found[0] + (f" (and {others} more, above)" if others else ""))


def submit(
    context: Context,
    words: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Any distlm command.")],
    address: Annotated[str, Option(metavar="URL", help="The cluster's dashboard, as in http://HEAD:8265.")],
    runtime_env: Annotated[
        str | None, Option(metavar="FILE", help="A Ray runtime environment, in YAML.")
    ] = None,
    submission_id: Annotated[str | None, Option(metavar="ID", help="A name for the job.")] = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Print the job's id, and leave it running.")] = False,
) -> None:
    """Run a command as a Ray job, show its log, and exit as it does.

    \b
    Example:
      distlm submit --address http://127.0.0.1:8265 -- train s3://bucket/data --run s3://bucket/runs/first
    """
    words = words[1:] if words[0] == "distlm" else words
    commands = sorted(set(context.find_root().command.commands) - {"submit"})  # type: ignore[attr-defined]
    if not words or words[0] not in commands:
        raise UserError(f"give a distlm command after --: one of {', '.join(commands)}")
    from distlm.commands.submit import submit

    follow = None if no_wait else partial(print, end="", flush=True)
    name, exit_code = submit(words, address, runtime_env, submission_id, follow)
    if exit_code is None:
        return print(name)
    raise Exit(exit_code)
