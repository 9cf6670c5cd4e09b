"""Expand the files, folders, globs and URIs that a user names into a list of files."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from distlm.errors import UserError
from distlm.store.folder import Entry, Folder

_HIDDEN = re.compile(r"\..*|_SUCCESS|_(common_)?metadata|__MACOSX|Thumbs\.db|desktop\.ini")
_LEFT_OUT = re.compile(
    r"(README|LICEN[CS]E)(\.(md|txt))?|dataset_(infos?|dict)\.json|.*\.bak|.*~", re.IGNORECASE
)
_BESIDE_SAVED_DATA = re.compile(r"state\.json|cache-.*\.arrow")
"""Hugging Face's `map`, `filter` and `shuffle` cache their results in the folder of a saved data set."""
_DOCUMENTATION = re.compile(
    r"(.*[-_. ])?(?i:READ[-_ ]?ME)([-_. ].*)?"
    r"|(LICEN[CS]ES?|COPYING|COPYRIGHT|NOTICE|CITATION|CHANGELOG|AUTHORS|(MD5|SHA\d+)SUMS)([-_. ].*)?"
    r"|(?i:(licen[cs]e|copying|copyright|citation)(\.\w+){0,2}|dataset_(infos?|dict)\.json|.*\.(bak|md5|sha256))"
)
"""Such a file is read if a user's glob matches it or if it may be text, but not without a warning."""
_NAMED_FILES = 5

log = logging.getLogger(__name__)


class Finder:
    """A finder expands folders and globs in order of name."""

    def __init__(self) -> None:
        self._left_out: list[Folder] = []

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
            inside = _visible(entry.place)
            is_saved_dataset = any(each.place.name == "dataset_info.json" for each in inside)
            for inner in inside:
                name = inner.place.name
                if _LEFT_OUT.fullmatch(name) or (is_saved_dataset and _BESIDE_SAVED_DATA.fullmatch(name)):
                    self._left_out.append(inner.place)
                elif inner.is_folder or inner.size is not None:
                    yield from self._files_in([inner])

    def report(self, files: Sequence[Entry]) -> None:
        """Say which files were left out, and which of those that are read seem only to describe the rest."""
        if self._left_out:
            log.info("left out as no part of the corpus: %s", first_few(self._left_out))
        doubtful = [file.place for file in files if _DOCUMENTATION.fullmatch(file.place.name)]
        if 0 < len(doubtful) < len(files):
            cure = "to leave such a file out, name the others with a glob such as 'DIR/part*'"
            log.warning("the text includes what looks like documentation (%s); %s", first_few(doubtful), cure)


def first_few(places: Sequence[Folder]) -> str:
    more = f" and {len(places) - _NAMED_FILES:,} more" * (len(places) > _NAMED_FILES)
    return ", ".join(map(str, places[:_NAMED_FILES])) + more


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
    finder.report(files)
    return files
