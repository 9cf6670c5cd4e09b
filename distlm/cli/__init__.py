"""The command line: the list of commands, their help, and how a log line or an error reaches the user.

Each command has its options, its checks and its printing in one of this package's files. It imports what
does its work only when it runs, so that `--help` is quick and a mistake is refused at once.
"""

import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from distlm import __version__
from distlm.cli import cluster, evaluate, experiments, models, prepare, rescore, runs, score, train, words
from distlm.errors import DistlmError, Interrupted, UserError
from distlm.tables import printable

_PATH_ERRORS = FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError


class _Command(TyperCommand):
    """Shows arguments exactly as their metavars spell them, because Typer adds brackets and Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(argument.metavar) for argument in self._of_kind(ctx, "argument"))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(argument.metavar, argument.help) for argument in self._of_kind(ctx, "argument")]
        options = [option.get_help_record(ctx) for option in self._of_kind(ctx, "option")]
        for title, rows in (("Arguments", arguments), ("Options", options)):
            with formatter.section(title):
                formatter.write_dl(rows)

    def _of_kind(self, ctx: Any, kind: str) -> list[Any]:
        return [parameter for parameter in self.get_params(ctx) if parameter.param_type_name == kind]


app = typer.Typer(
    help="Train and evaluate the neural probabilistic language model of Bengio et al. (2003).",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: list[Callable[..., None]] = [
    *(train.demo, prepare.prepare, train.train),
    *(evaluate.evaluate, score.score, rescore.rescore, words.complete, words.generate, words.neighbors),
    *(models.ngram, models.mix, models.export),
    *(runs.status, runs.report),
    *(experiments.plan, experiments.bench, experiments.reproduce),
    *(cluster.doctor, cluster.submit, runs.sync),
]
for _command in _COMMANDS:  # in the order of `distlm --help`
    app.command("eval" if _command is evaluate.evaluate else _command.__name__, cls=_Command)(_command)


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
        print("\n".join(map(printable, line.split("\n"))) + "\n", end="", file=sys.stderr, flush=True)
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
        _fail(UserError(_explain(error)))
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
        from distlm.store.filesystems import unwritable

        _fail(unwritable(error, str(error.filename or "the output")) or DistlmError(str(error)))
    except DistlmError as error:
        _fail(error)


def _explain(error: typer.TyperException) -> str:
    """Word a mistake that the parser has found in a command's options."""
    context, reason = getattr(error, "ctx", None), error.format_message().rstrip(".")
    reason = reason.replace("Value error, ", "")  # Typer passes on this prefix of pydantic's.
    if context and reason.startswith("No such option"):
        usage = " ".join(context.command.collect_usage_pieces(context))
        if "KEY=VALUE" in usage:
            reason += "; a setting is written KEY=VALUE, and --cfg job lists them"
        elif "-- COMMAND" in usage:
            reason += "; put -- before the command to run"
    return f"{reason} (see {context.command_path if context else 'distlm'} --help)"


def _is_broken_pipe(ending: SystemExit) -> bool:
    """Say whether the reader of stdout has closed the pipe, as `head` does once it has enough."""
    try:
        print(end="", flush=True)
    except BrokenPipeError:
        return True
    return isinstance(ending.__context__, BrokenPipeError)


def _fail(error: DistlmError) -> None:
    from distlm.store.folder import redact
    from distlm.training.lease import is_debugging, traceback_of

    if is_debugging() and (handled := sys.exception()):
        _print_to_stderr(traceback_of(handled))
    label = "interrupted" if isinstance(error, Interrupted) else "error"
    _print_to_stderr(f"{label}: {redact(' '.join(str(error).splitlines()))}")
    sys.exit(error.exit_code)
