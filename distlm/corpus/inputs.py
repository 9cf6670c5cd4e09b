"""Expand the files, folders, globs and URIs that a user names into a list of files."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from distlm.errors import UserError
from distlm.store.folder import Entry, Folder

_HIDDEN = re.compile(r"\..*|_SUCCESS|_(common_)?metadata|__MACOSX|Thumbs\.db|desktop\.ini")
_DOCUMENTATION = re.compile(
    r"(README|LICEN[CS]E)(\.(md|txt))?|dataset_infos?\.json|.*\.bak|.*~", re.IGNORECASE
)

log = logging.getLogger(__name__)


class Finder:
    """A finder expands folders and globs in order of name."""

    def __init__(self) -> None:
        self.left_out: list[Folder] = []
        """These files, such as a README, were skipped although a user might expect them to be read."""

    def files(self, path: str) -> list[Entry]:
        entry = Folder(path).entry()
        base, patterns = split_glob(path)
        if entry is None and not patterns:
            raise UserError(f"{Folder(path)} does not exist; check the path")
        found = list(self._files_in([entry] if entry else _matches(Folder(base), patterns)))
        if not found:
            raise UserError(f"{Folder(path)} {'holds' if entry else 'matches'} no files; check the path")
        return found

    def _files_in(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if not entry.is_folder:
                if entry.size == 0 and not entry.place.exists():
                    raise UserError(f"{entry.place} is a link to nothing; mend it, or remove it")
                yield entry
                continue
            for inner in _visible(entry.place):
                if _DOCUMENTATION.fullmatch(inner.place.name):
                    self.left_out.append(inner.place)
                elif inner.is_folder or inner.size is not None:
                    yield from self._files_in([inner])


def _visible(folder: Folder) -> list[Entry]:
    return [entry for entry in folder.entries() if not _HIDDEN.fullmatch(entry.place.name)]


def split_glob(path: str) -> tuple[str, list[str]]:
    """Return the folder above the first wildcard, and the names after it. A URI's `?` is its query."""
    path, mark, query = path.partition("?") if "://" in path else (path, "", "")
    if not (wildcard := re.search(r"[*?\[]", path)):
        return path, []
    cut = path.rfind("/", 0, wildcard.start()) + 1
    return (path[:cut] or ".") + mark + query, [name for name in path[cut:].split("/") if name]


def _matches(folder: Folder, patterns: list[str]) -> Iterator[Entry]:
    first, *rest = patterns
    if first == "**" and rest:
        yield from _matches(folder, rest)
        rest = patterns
    for entry in _visible(folder):
        if entry.place.name == first or fnmatchcase(entry.place.name, first):
            if not rest:
                yield entry
            elif entry.is_folder:
                yield from _matches(entry.place, rest)


def input_files(inputs: Sequence[str]) -> list[Entry]:
    finder = Finder()
    files = [file for path in inputs for file in finder.files(path)]
    if left_out := finder.left_out:
        log.info("left out %d files that describe the data, such as %s", len(left_out), left_out[0])
    return files
