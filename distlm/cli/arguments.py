"""What the commands that take Hydra overrides have in common."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.config.compose import Settings
    from distlm.storage import Entry, Folder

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
Fast = Annotated[
    bool,
    typer.Option("--fast", help="Approximate: skip the normaliser of a network that was trained for that."),
]
InferUnknown = Annotated[
    bool,
    typer.Option("--infer-unknown", help="Guess an unknown word's features from its contexts and spelling."),
]
ShareUnknown = Annotated[
    bool,
    typer.Option(help="Share the probability of <unk> among the words that it stands for. eval does not."),
]
Side = Annotated[
    str,
    typer.Option("--vectors", metavar="input|output", help="The word features, or the output layer's rows."),
]

_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w./@-]*=|~[A-Za-z_][\w.@-]*(=|$)")


def split_arguments(arguments: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """Paths and overrides. Something that exists is a path, whatever it looks like."""
    paths: list[str] = []
    overrides: list[str] = []
    for argument in arguments or ():
        (overrides if _OVERRIDE.match(argument) and not os.path.exists(argument) else paths).append(argument)
    return paths, overrides


def piped(path: str) -> str:
    return "/dev/stdin" if path == "-" else path


def input_file(path: str) -> "Entry":
    from distlm.storage import Folder

    if (entry := Folder(piped(path)).entry()) is None:
        raise UserError(f"{Folder(path)} does not exist; check the path")
    if entry.is_folder:
        raise UserError(f"{entry.place} is a folder; give one file")
    return entry


def new_file(path: str, option: str = "--out", replace: bool = False) -> "Folder":
    from distlm.storage import Folder

    file = Folder(path)
    if file.is_folder() or (file.exists() and not (replace and file.is_file())):
        raise UserError(f"{file} exists; delete it, or choose another {option}")
    return file if file.exists() else Folder.for_output(path, option)


def one_of(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"there is no --{option} {value}; choose from {', '.join(choices)}")


def at_least_one(**options: int | None) -> None:
    for name, value in options.items():
        if value is not None and value < 1:
            raise UserError(f"--{name.replace('_', '-')} {value} is not allowed: it must be at least 1")


def shown(text: str) -> str:
    """A corpus's words must not drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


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
