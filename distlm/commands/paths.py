"""This module turns the paths that a user gives into files and models, and refuses those that will not do."""

import os

from distlm.errors import UserError
from distlm.scoring.handle import Handle
from distlm.store.folder import Entry, Folder


def find_model(
    path: str | os.PathLike[str], fast: bool = False, share_unknown: bool = True, infer_unknown: bool = False
) -> Handle:
    return Handle.to(Folder(path), fast, share_unknown, infer_unknown)


def expand_stdin(path: str) -> str:
    return "/dev/stdin" if path == "-" else path


def input_file(path: str) -> Entry:
    if (entry := Folder(expand_stdin(path)).entry()) is None:
        raise UserError(f"{Folder(path)} does not exist; check the path")
    if entry.is_folder:
        raise UserError(f"{entry.place} is a folder; give one file")
    return entry


def new_file(path: str, option: str = "--out", replace: bool = False) -> Folder:
    file = Folder(path)
    if file.is_folder() or (file.exists() and not (replace and file.is_file())):
        raise UserError(f"{file} exists; delete it, or choose another {option}")
    return file if file.exists() else Folder.for_output(path, option)
