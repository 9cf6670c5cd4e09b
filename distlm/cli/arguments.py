"""Options, and checks on arguments, that several commands share."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.store.folder import Entry, Folder

ModelPlace = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A model folder, a run folder or an ARPA file.")
]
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


def piped(path: str) -> str:
    return "/dev/stdin" if path == "-" else path


def input_file(path: str) -> "Entry":
    from distlm.store.folder import Folder

    if (entry := Folder(piped(path)).entry()) is None:
        raise UserError(f"{Folder(path)} does not exist; check the path")
    if entry.is_folder:
        raise UserError(f"{entry.place} is a folder; give one file")
    return entry


def new_file(path: str, option: str = "--out", replace: bool = False) -> "Folder":
    from distlm.store.folder import Folder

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
