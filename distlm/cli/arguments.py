"""What the commands that take Hydra overrides have in common."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.config.compose import Settings

Config = TypeVar("Config")

ConfigDir = Annotated[
    str | None, typer.Option("--config-dir", "-cd", metavar="DIR", help="A folder of your own Hydra configs.")
]
ConfigName = Annotated[
    str | None,
    typer.Option("--config-name", "-cn", metavar="NAME", help="Your primary config in that folder."),
]
Cfg = Annotated[
    str | None, typer.Option("--cfg", metavar="job", help="Print the settings and do nothing else.")
]
Resolve = Annotated[bool, typer.Option("--resolve", help="With --cfg, resolve interpolations.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w./@-]*=|~[A-Za-z_][\w.@-]*(=|$)")


def split_arguments(arguments: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """Paths and overrides. Something that exists is a path, whatever it looks like."""
    paths: list[str] = []
    overrides: list[str] = []
    for argument in arguments or ():
        (overrides if _OVERRIDE.match(argument) and not os.path.exists(argument) else paths).append(argument)
    return paths, overrides


def data_literal(paths: list[str]) -> str | list[str] | None:
    """The setting `data` for the DATA arguments."""
    return paths if len(paths) > 1 else next(iter(paths), None)


def load_or_show(settings: "Settings[Config]", cfg: str | None, resolve: bool) -> Config:
    """The settings, unless `--cfg` asks to see them: then print them and exit."""
    if cfg is None:
        if resolve:
            raise UserError("--resolve goes with --cfg job")
        return settings.load()
    if cfg != "job":
        raise UserError(f"--cfg {cfg} is not supported; use --cfg job")
    print(settings.as_yaml(resolve), end="")
    raise typer.Exit
