"""Write a model into a folder so that a failure leaves nothing, and a kill does not hinder the next try.

The folder may also hold the user's files, and an object store cannot rename a finished folder into place.
So a marker says that the files with a model's names are leftovers. Without the marker, they are the user's.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from distlm.errors import DistlmError, UserError
from distlm.store.drafts import DRAFT_NAME
from distlm.store.folder import MANIFEST, Folder

_FILES = r"manifest\.json|vocabulary\.parquet|[^/]+-\d{9,}\.safetensors"
_NESTED = rf"(parts/\d+/)*({_FILES}|tokenizer\.json)"
_MODEL = rf"{_FILES}|parts/\d+/{_NESTED}"  # A tokenizer.json at the top may well be the user's.


class Contents(NamedTuple):
    """This describes what one format writes. `files` and `folders` are patterns for relative paths."""

    marker: str
    last: str
    """This file is written last, and makes the folder complete."""
    files: str
    folders: str


MODEL_FOLDER = Contents(".unfinished-model", MANIFEST, _MODEL, r"(parts/\d+/)*(parts/)?")
MLFLOW_MODEL = Contents(
    ".unfinished-mlflow",
    "MLmodel",
    rf"MLmodel|(conda|python_env)\.yaml|requirements\.txt|data/model/{_NESTED}",
    rf"data/(model/{MODEL_FOLDER.folders})?",
)


@contextmanager
def writing(out: Folder, contents: Contents) -> Iterator[None]:
    """Clear `out` of an earlier try, and of this one if it fails. The user's files are never replaced."""
    is_marked = out.exists(contents.marker) and not out.exists(contents.last)
    if not is_marked and (taken := [path for path in _paths(out, contents) if not path.endswith("/")]):
        cure = "move that and any other files of a model, or choose another --out"
        raise UserError(f"{out} already has a {taken[0]}; {cure}")
    is_new, parents = not out.exists(), [] if "://" in out.location else Path(out.location).parents
    new_parents = [parent for parent in parents if not parent.exists()]
    try:
        if is_marked:
            _clear(out, contents)
        out.put(contents.marker, b"")
        yield
    except BaseException:
        with suppress(OSError, DistlmError):  # If storage is away, the marker stays for the next try.
            out.delete(contents.last)
            _clear(out, contents)
            out.delete(contents.marker)
            if is_new and not out.names():
                out.delete("")
            for parent in new_parents:
                parent.rmdir()
        raise
    out.delete(contents.marker)


def holds_more(out: Folder, contents: Contents) -> bool:
    """Say whether `out` holds anything but the leftovers of an earlier try."""
    own = {contents.marker, *(_paths(out, contents) if out.exists(contents.marker) else ())} - {contents.last}
    return any(own.isdisjoint([name, f"{name}/"]) and not DRAFT_NAME.fullmatch(name) for name in out.names())


def _clear(out: Folder, contents: Contents) -> None:
    for path in [*filter(DRAFT_NAME.fullmatch, out.names()), *_paths(out, contents)]:
        if not path.endswith("/") or all(map(DRAFT_NAME.fullmatch, (out / path[:-1]).names())):
            out.delete(path.removesuffix("/"))


def _paths(out: Folder, contents: Contents, prefix: str = "") -> Iterator[str]:
    """Yield the paths that the format writes. A folder's ends in / and follows its own."""
    for entry in (out / prefix[:-1] if prefix else out).entries():
        path = prefix + entry.place.name
        if entry.is_folder and re.fullmatch(contents.folders, f"{path}/"):
            yield from _paths(out, contents, f"{path}/")
            yield f"{path}/"
        elif not entry.is_folder and re.fullmatch(contents.files, path):
            yield path
