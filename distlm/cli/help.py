"""The layout of a command's help."""

from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """Shows arguments as their metavars spell them. Typer would add brackets and Python's types."""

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
