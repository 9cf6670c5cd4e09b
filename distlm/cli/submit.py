import logging
from typing import Annotated

import typer

from distlm.errors import UserError

log = logging.getLogger(__name__)


def command(
    context: typer.Context,
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Any distlm command.")],
    address: Annotated[
        str, typer.Option(metavar="URL", help="The cluster's dashboard, as in http://HEAD:8265.")
    ],
    runtime_env: Annotated[
        str | None, typer.Option(metavar="FILE", help="A Ray runtime environment, in YAML.")
    ] = None,
    submission_id: Annotated[str | None, typer.Option(metavar="ID", help="A name for the job.")] = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Print the job's id, and leave it running.")
    ] = False,
) -> None:
    """Run a command as a Ray job, show its log, and exit as it does.

    \b
    Example:
      distlm submit --address http://127.0.0.1:8265 -- train s3://bucket/data --run s3://bucket/runs/first
    """
    from distlm.store.folder import redact

    words = words[1:] if words[0] == "distlm" else words
    commands = sorted(set(context.find_root().command.commands) - {"submit"})  # type: ignore[attr-defined]
    if not words or words[0] not in commands:
        raise UserError(f"give a distlm command after --: one of {', '.join(commands)}")
    if shown := next((redact(word) for word in words if redact(word) != word), None):
        raise UserError(
            f"{shown} holds credentials, which Ray would show and log; put them in the nodes' environment"
        )

    from distlm.runtime.jobs import Jobs, read_environment

    environment = read_environment(runtime_env) if runtime_env else {}
    jobs = Jobs(address)
    name = jobs.submit(words, environment, submission_id)
    if no_wait:
        print(name)
        return
    log.info("submitted job %s; Ctrl-C leaves it running", name)
    raise typer.Exit(jobs.follow(name, lambda text: print(text, end="", flush=True)))
