"""The command line parses arguments, calls a function of `distlm.commands`, and prints its result.

Each command imports that function only when it runs, so that `--help` is quick.
"""

import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from distlm import __version__
from distlm.cli import cluster, experiments, models, rescore, runs, score, scoring, training, words
from distlm.cli.help import Command, explain
from distlm.errors import DistlmError, Interrupted, UserError
from distlm.tables import printable

app = typer.Typer(
    help="Train and evaluate the neural probabilistic language model of Bengio et al. (2003).",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: list[Callable[..., None]] = [
    *(training.demo, training.prepare, training.train),
    *(scoring.evaluate, score.score, rescore.rescore, scoring.complete),
    *(words.generate, words.neighbors),
    *(models.ngram, models.mix, models.export),
    *(runs.status, runs.report),
    *(experiments.plan, experiments.bench, experiments.reproduce),
    *(cluster.doctor, cluster.submit, runs.sync),
]
for _command in _COMMANDS:  # in the order of `distlm --help`
    app.command("eval" if _command is scoring.evaluate else _command.__name__, cls=Command)(_command)

_PATH_ERRORS = FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError


def _print_version(asked: bool) -> None:
    if asked:
        print(f"distlm {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


class _StderrHandler(logging.Handler):
    """Logs to whatever `sys.stderr` is at the time, because a progress bar replaces it while drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        thread = "" if record.threadName == "MainThread" else f"[{record.threadName}] "
        _print_to_stderr(f"{label}{thread}{record.getMessage()}")


def _print_to_stderr(line: str) -> None:
    """Print a line, ignoring a closed stderr, which must not cost a run its checkpoint or its exit code."""
    try:
        print(
            "".join(f"{printable(part)}\n" for part in line.split("\n")), end="", file=sys.stderr, flush=True
        )
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def main(arguments: list[str] | None = None) -> None:
    log = logging.getLogger("distlm")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    try:
        arguments = sys.argv[1:] if arguments is None else arguments
        sys.exit(app(arguments or ["--help"], prog_name="distlm", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _fail(UserError(explain(error)))
    except SystemExit as ending:
        if _is_broken_pipe(ending):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # so that the flush at exit cannot fail
            sys.exit(0)
        if ending.code == 130:  # Typer exits with this on Ctrl-C
            _fail(Interrupted("stopped at once; run the same command again"))
        raise
    except _PATH_ERRORS as error:
        _fail(UserError(f"{error}; check the path"))
    except OSError as error:
        from distlm.store.faults import unwritable

        _fail(unwritable(error, str(error.filename or "the output")) or DistlmError(str(error)))
    except DistlmError as error:
        _fail(error)


def _is_broken_pipe(ending: SystemExit) -> bool:
    """Say whether the reader of stdout has closed the pipe, as `head` does once it has enough."""
    try:
        print(end="", flush=True)
    except BrokenPipeError:
        return True
    return isinstance(ending.__context__, BrokenPipeError)


def _fail(error: DistlmError) -> None:
    from distlm.store.folder import redact
    from distlm.training.failures import is_debugging, traceback_of

    if is_debugging() and (handled := sys.exception()):
        _print_to_stderr(traceback_of(handled))
    label = "interrupted" if isinstance(error, Interrupted) else "error"
    _print_to_stderr(f"{label}: {redact(' '.join(str(error).splitlines()))}")
    sys.exit(error.exit_code)
