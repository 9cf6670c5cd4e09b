"""Plan the files that `score --out` writes, and reserve their names."""

import itertools
import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from distlm.config.schema import ReadingConfig
from distlm.corpus.inputs import input_files, split_glob
from distlm.corpus.readers.spans import Span
from distlm.errors import UserError
from distlm.scoring.handle import Handle
from distlm.scoring.notes import Receipts
from distlm.scoring.results import Columns
from distlm.scoring.selection import Selection
from distlm.store.folder import Entry, Folder
from distlm.store.threads import in_threads

SPAN_BYTES = 2**24

_NOTES, _PLAN = ".scored", "plan.json"
_WITHOUT_SHARES = {"--keep": False, "--buckets": False}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    model: Handle
    reading: ReadingConfig
    columns: Columns
    selection: Selection
    out: Folder

    @property
    def settings(self) -> dict[str, Any]:
        """Return what must stay the same in one output folder, under the names that a user knows."""
        reading = {each.name: getattr(self.reading, each.name) for each in fields(ReadingConfig)}
        return reading | {
            "MODEL": self.model.version,
            "--fast": self.model.fast,
            "--share-unknown": self.model.share_unknown,
            "--infer-unknown": self.model.infer_unknown,
            "--prefix": self.columns.prefix,
            "--min-perplexity": self.selection.bounds.least,
            "--max-perplexity": self.selection.bounds.most,
            "--keep": len(self.selection.shares) == 1,
            "--buckets": len(self.selection.shares) > 1,
        }

    @property
    def tables(self) -> Folder:
        """This folder holds the scores that are stored for ranking."""
        return self.out / f"{_NOTES}/tables"

    @property
    def scored(self) -> Receipts:
        return Receipts(self.out / f"{_NOTES}/scored")

    @property
    def written(self) -> Receipts:
        return Receipts(self.out / f"{_NOTES}/written")

    def require_shared(self) -> None:
        """Refuse to work on a node that does not see the plan in the output folder."""
        self.out.mark_reachable()
        if not self.out.is_file(f"{_NOTES}/{_PLAN}"):
            raise UserError(
                f"{self.out} is not shared; put --out on storage that every node has, or set workers=1"
            )


@dataclass(frozen=True)
class Piece:
    """A piece is an input file, or a span of a large one. It gives an output for each part that is kept."""

    span: Span
    source: str
    name: str
    outputs: list[str]

    @property
    def origin(self) -> list[str | int | None]:
        """Return what reveals that the input has changed."""
        return [self.source, self.span.file.size, self.span.file.modified, self.span.start, self.span.stop]


def plan(job: Job, inputs: Sequence[str]) -> list[Piece]:
    """Return every piece, finished or not, and reserve their output names. No other file is replaced."""
    out, notes, pieces = job.out, job.out / _NOTES, dict[str, Piece]()
    before = notes.get_json(_PLAN) if notes.is_file(_PLAN) else {"settings": {}, "sources": {}, "names": {}}
    written = {name: before["sources"][name] for name in passing(out.is_file, before["sources"])}
    names = {source: before["names"][source] for source in written.values()}
    for source, file, name in _named_files(inputs, out):
        name = names.setdefault(source, name)  # A file keeps its name from an earlier call.
        spans = Span.of(file, job.reading).cut(SPAN_BYTES, job.reading)
        for number, span in enumerate(spans):
            output = _output_name(name, span, number, len(spans))
            piece = Piece(
                span, source, output, [posixpath.join(part, output) for part in job.selection.parts]
            )
            if (other := pieces.setdefault(output, piece)) is not piece:
                raise UserError(
                    f"{other.span.file.place} and {file.place} would both become {output}; rename one"
                )

    settings = _WITHOUT_SHARES | before["settings"]
    changed = [key for key, value in job.settings.items() if settings.get(key, value) != value]
    if changed and written:
        raise UserError(f"{out} was scored with another {changed[0]}; delete it, or choose another --out")
    sources = {name: piece.source for piece in pieces.values() for name in piece.outputs}
    if taken := passing(out.exists, (name for name in sources if written.get(name) != sources[name])):
        raise UserError(f"{out / taken[0]} exists, and is not from {sources[taken[0]]}; choose another --out")
    if changed or not before["settings"]:
        notes.delete("")
    known = set(sources.values())
    for name in [name for name, source in written.items() if source in known and name not in sources]:
        out.delete(name)  # Its input is now divided differently.
        del written[name]
    if others := [name for name in written if name not in sources]:
        log.warning(
            "%s also holds %d files from other inputs than these, such as %s", out, len(others), others[0]
        )
    notes.put_json(_PLAN, {"settings": job.settings, "sources": written | sources, "names": names})
    return list(pieces.values())


def passing(test: Callable[[str], bool], names: Iterable[str]) -> list[str]:
    """Return the names that pass a test which has to ask the storage."""
    names = list(names)
    return list(itertools.compress(names, in_threads(test, names)))


def _named_files(inputs: Sequence[str], out: Folder) -> Iterator[tuple[str, Entry, str]]:
    """Return each file once: its identity, itself, and its path from the deepest folder above all inputs."""
    files = {file.place.identity: file for file in input_files(inputs)}
    inside = f"{out.identity}/"
    files = {key: file for key, file in files.items() if not key.startswith(inside)}
    if not files:
        raise UserError(f"every input is inside {out}; choose another --out")
    if pipes := [file for file in files.values() if file.size is None]:
        raise UserError(f"{pipes[0].place} is a pipe, and --out needs files; save it first, or drop --out")
    places = [Folder(path if Folder(path).exists() else split_glob(path)[0]) for path in inputs]
    folders = [_path(each) if each.is_folder() else posixpath.dirname(_path(each)) for each in places]
    root = posixpath.commonpath(folders)
    return ((key, file, posixpath.relpath(_path(file.place), root)) for key, file in files.items())


def _path(place: Folder) -> str:
    return posixpath.normpath(f"/{place.path.lstrip('/')}")


def _output_name(name: str, span: Span, number: int, count: int) -> str:
    """Name the output. Parquet and Arrow give Parquet, and the rest JSON Lines, compressed as it was."""
    kind = "parquet" if span.is_columnar else "jsonl"
    packing = f".{span.compression}" * bool(span.compression)
    stem = re.sub(rf"(?i)(\.{kind})?({re.escape(packing)})?$", "", name, count=1)
    part = f"-{number:05}-of-{count:05}" if count > 1 else ""
    return f"{stem}{part}.{kind}{packing if kind == 'jsonl' else ''}"
