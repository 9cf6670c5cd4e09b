"""This module formats a command's help, and the message for a mistake in its options."""

from typing import Any

from typer import TyperException
from typer.core import TyperCommand


class Command(TyperCommand):
    """Shows arguments exactly as their metavars spell them, because Typer adds brackets and Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self._of_kind(ctx, "argument"))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(each.metavar, each.help) for each in self._of_kind(ctx, "argument")]
        options = [each.get_help_record(ctx) for each in self._of_kind(ctx, "option")]
        for title, rows in (("Arguments", arguments), ("Options", options)):
            with formatter.section(title):
                formatter.write_dl(rows)

    def _of_kind(self, ctx: Any, kind: str) -> list[Any]:
        return [each for each in self.get_params(ctx) if each.param_type_name == kind]


def explain(error: TyperException) -> str:
    context, reason = getattr(error, "ctx", None), error.format_message().rstrip(".")
    if context and reason.startswith("No such option"):
        usage = " ".join(context.command.collect_usage_pieces(context))
        if "KEY=VALUE" in usage:
            reason += "; a setting is written KEY=VALUE, and --cfg job lists them"
        elif "-- COMMAND" in usage:
            reason += "; put -- before the command to run"
    return f"{reason} (see {context.command_path if context else 'distlm'} --help)"
