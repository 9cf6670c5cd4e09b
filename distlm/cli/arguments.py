"""The arguments and options that several commands share, and the files and models that they name."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.scoring.handle import Handle
    from distlm.store.folder import Entry, Folder

ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model folder, a run folder or an ARPA file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Fast = Annotated[
    bool, Option("--fast", help="Approximate: skip a network's normaliser, if it is close to 1.")
]
InferUnknown = Annotated[
    bool, Option("--infer-unknown", help="Guess an unknown word's features from its contexts and spelling.")
]
ShareUnknown = Annotated[
    bool, Option(help="Share the probability of <unk> among the words that it stands for. eval does not.")
]
Vectors = Annotated[
    Literal["input", "output"],
    Option("--vectors", metavar="input|output", help="The word features, or the output layer's rows."),
]


def find_model(path: str, fast: bool, share_unknown: bool, infer_unknown: bool) -> "Handle":
    from distlm.scoring.handle import Handle
    from distlm.store.folder import Folder

    return Handle.to(Folder(path), fast, share_unknown, infer_unknown)


def expand_stdin(path: str) -> str:
    return "/dev/stdin" if path == "-" else path


def input_file(path: str) -> "Entry":
    from distlm.store.folder import Folder

    if (entry := Folder(expand_stdin(path)).entry()) is None:
        raise UserError(f"{Folder(path)} does not exist; check the path")
    if entry.is_folder:
        raise UserError(f"{entry.place} is a folder; give one file")
    return entry


def new_file(path: str, option: str = "--out") -> "Folder":
    from distlm.store.folder import Folder

    if (file := Folder(path)).exists():
        raise UserError(f"{file} exists; delete it, or choose another {option}")
    return Folder.for_output(path, option)
