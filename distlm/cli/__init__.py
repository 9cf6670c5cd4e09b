"""The command line. A command imports what it needs when it runs, so that `--help` is quick."""

import logging
import os
import sys
from typing import Annotated

import typer

from distlm import __version__
from distlm.cli import (
    bench,
    demo,
    doctor,
    evaluate,
    export,
    generate,
    mix,
    neighbors,
    ngram,
    plan,
    prepare,
    report,
    reproduce,
    rescore,
    score,
    status,
    submit,
    sync,
    train,
)
from distlm.cli.help import Command, explain
from distlm.errors import DistlmError, Interrupted, UserError

app = typer.Typer(
    help="Train and evaluate the neural probabilistic language model of Bengio et al. (2003).",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = {
    "demo": demo,
    "prepare": prepare,
    "train": train,
    "eval": evaluate,
    "score": score,
    "rescore": rescore,
    "generate": generate,
    "neighbors": neighbors,
    "ngram": ngram,
    "mix": mix,
    "export": export,
    "status": status,
    "report": report,
    "plan": plan,
    "bench": bench,
    "reproduce": reproduce,
    "doctor": doctor,
    "submit": submit,
    "sync": sync,
}
for _name, _module in _COMMANDS.items():
    app.command(_name, cls=Command)(_module.command)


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


class _Stderr(logging.Handler):
    """Looks stderr up each time, as a progress bar stands in for it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        point = "" if record.threadName == "MainThread" else f"[{record.threadName}] "
        _say(f"{label}{point}{record.getMessage()}")


def _say(line: str) -> None:
    """A closed pipe or terminal must not cost a run its checkpoint, or a command its exit code."""
    try:
        print(f"{line}\n", end="", file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def main(arguments: list[str] | None = None) -> None:
    log = logging.getLogger("distlm")
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.INFO)
    try:
        arguments = sys.argv[1:] if arguments is None else arguments
        sys.exit(app(arguments or ["--help"], prog_name="distlm", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _fail(UserError(explain(error)))
    except SystemExit as ending:
        if _reader_has_gone(ending):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # for what is flushed at exit
            sys.exit(0)
        if ending.code == 130:  # Typer's answer to Ctrl-C
            _fail(Interrupted("stopped at once; run the same command again"))
        raise
    except (
        FileNotFoundError,
        FileExistsError,
        NotADirectoryError,
        IsADirectoryError,
        PermissionError,
    ) as error:
        _fail(UserError(f"{error}; check the path"))
    except OSError as error:
        _fail(DistlmError(str(error)))
    except DistlmError as error:
        _fail(error)


def _reader_has_gone(ending: SystemExit) -> bool:
    """As `head` does once it has enough."""
    try:
        print(end="", flush=True)
    except BrokenPipeError:
        return True
    return isinstance(ending.__context__, BrokenPipeError)


def _fail(error: DistlmError) -> None:
    from distlm.store.folder import redact

    label = "interrupted" if isinstance(error, Interrupted) else "error"
    _say(f"{label}: {redact(' '.join(str(error).splitlines()))}")
    sys.exit(error.exit_code)
