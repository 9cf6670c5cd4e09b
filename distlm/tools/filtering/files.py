"""Plan the files that `score --out` writes, so that none replaces a file of the user's."""

import itertools
import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from distlm.config.schema import ReadingConfig, ScoreConfig
from distlm.data.dataset import fingerprint
from distlm.data.inputs import input_files, split_glob
from distlm.data.readers.forms import judge
from distlm.data.readers.spans import Reading, Span
from distlm.data.workspace import Receipts, Workspace
from distlm.errors import UserError
from distlm.scoring.handle import Handle
from distlm.store.digests import sha256_of
from distlm.store.folder import Entry, Folder
from distlm.store.threads import in_threads
from distlm.tools.filtering.results import Columns
from distlm.tools.filtering.selection import Selection

SPAN_BYTES = 2**24

_NOTES, _PLAN = ".scored", "plan.json"
_FORMAT = 2
_SMALL_OBJECT_BYTES = 2**20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    model: Handle
    against: Handle | None
    reading: ScoreConfig
    columns: Columns
    selection: Selection
    out: Folder

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Return what must stay the same in one output folder, under the names that a user knows."""
        reading = {key.name: getattr(self.reading, key.name) for key in fields(ReadingConfig)}
        return reading | {
            "MODEL": _model_version(self.model),
            "--against": self.against and _model_version(self.against),
            "--fast": self.columns.approximate,
            "--share-unknown": self.model.share_unknown,
            "--infer-unknown": self.model.infer_unknown,
            "--prefix": self.columns.prefix,
            f"--min-{self.columns.ranked}": self.selection.bounds.least,
            f"--max-{self.columns.ranked}": self.selection.bounds.most,
            "--keep": len(self.selection.shares) == 1,
            "--buckets": len(self.selection.shares) > 1,
        }

    @cached_property
    def work(self) -> Workspace:
        return Workspace(self.out, _NOTES, fingerprint(self.settings))

    @property
    def tables(self) -> Folder:
        """This folder holds the scores that are stored for ranking."""
        return self.work.root / "tables"

    @property
    def scored(self) -> Receipts:
        return Receipts(self.work.root / "scored")

    @property
    def written(self) -> Receipts:
        return Receipts(self.work.root / "written")


@dataclass(frozen=True)
class Piece:
    """A piece is an input file, or a span of a large one. It gives an output for each part that is kept."""

    span: Span
    source: str
    version: str
    name: str
    outputs: list[str]

    @property
    def origin(self) -> list[str | int | None]:
        """Return what reveals that the input has changed."""
        return [self.source, self.version, self.span.start, self.span.stop]


def plan(job: Job, inputs: Sequence[str]) -> list[Piece]:
    """Return every piece, finished or not, and delete the outputs that no longer belong in the folder."""
    out, notes = job.out, job.work.root
    empty: dict[str, Any] = {"format": _FORMAT, "settings": {}, "inputs": [], "names": {}}
    before = notes.get_json(_PLAN) if notes.is_file(_PLAN) else empty
    if before.get("format") != _FORMAT:
        raise UserError(f"{out} was scored by another release of distlm; delete it, or choose another --out")
    receipts = job.written.read().values()
    listed = {name: receipt for receipt in receipts for name in receipt["outputs"]}
    written = {name: listed[name]["origin"][0] for name in _passing(out.is_file, listed)}
    changed = [key for key, value in job.settings.items() if before["settings"].get(key) != value]
    if changed and written:
        raise UserError(f"{out} was scored with another {changed[0]}; delete it, or choose another --out")
    names = {source: before["names"][source] for source in written.values()}
    pieces = _pieces(job, inputs, names)
    sources = {name: piece.source for piece in pieces for name in piece.outputs}
    named = set(sources.values())
    # Only a share makes an output depend on the other inputs. A call with none of the last's is a new batch.
    is_repeated = bool(job.selection.shares) and not named.isdisjoint(before["inputs"])
    withdrawn = set(before["inputs"]) - named if is_repeated else set()

    at_stake = [name for name, source in written.items() if source in named or source in withdrawn]
    for name in _passing(lambda name: sha256_of(out / name) != listed[name]["outputs"][name], at_stake):
        if written[name] in named:  # The user has edited or replaced it, so it must stay.
            del written[name]
        else:
            withdrawn.discard(written[name])
    if taken := _passing(out.exists, (name for name in sources if written.get(name) != sources[name])):
        raise UserError(
            f"{out / taken[0]} exists, and is not as it was written from {sources[taken[0]]}; "
            "move it, or choose another --out"
        )
    others = [name for name, source in written.items() if source not in named and source not in withdrawn]
    if others and job.selection.shares:
        raise UserError(
            f"{out / others[0]} is from {written[others[0]]}, and a share is of all the inputs together; "
            "name that input too, delete its output, or choose another --out"
        )
    if others:
        log.warning("%s also holds %d files from other inputs, such as %s", out, len(others), others[0])
    if dropped := [name for name, source in written.items() if source in withdrawn]:
        log.warning(
            "deleting the outputs of withdrawn inputs, such as %s (%d in all)", out / dropped[0], len(dropped)
        )
    # The outputs of an input that is now divided differently go too.
    list(in_threads(out.delete, list(written.keys() - sources.keys() - set(others))))
    job.work.claim(keep=[] if changed else notes.names())
    planned = {"format": _FORMAT, "settings": job.settings, "inputs": sorted(named), "names": names}
    notes.put_json(_PLAN, planned)
    return pieces


def check_forms(files: list[Entry], config: ReadingConfig, follows_pipe: bool = False) -> None:
    """Refuse a file for its form before any other gives output. A pipe can be judged only as it is read."""

    def check(file: Entry) -> None:
        if (span := Span.of(file, config)).file.size is not None:
            judge(Reading(span, config, follows_pipe=follows_pipe))

    list(in_threads(check, files))


def _pieces(job: Job, inputs: Sequence[str], names: dict[str, str]) -> list[Piece]:
    """Divide the inputs. A file keeps its name from an earlier call, and a new one's is added to `names`."""
    files, pieces = list(_named_files(inputs, job.out)), dict[str, Piece]()
    check_forms([file for _, file, _ in files], job.reading)
    versions = in_threads(_version, [file for _, file, _ in files])
    for (source, file, name), version in zip(files, versions, strict=True):
        spans = Span.of(file, job.reading).cut(SPAN_BYTES, job.reading)
        for number, span in enumerate(spans):
            output = _output_name(names.setdefault(source, name), span, number, len(spans))
            outputs = [posixpath.join(part, output) for part in job.selection.parts]
            if other := pieces.get(output):
                raise UserError(
                    f"{other.span.file.place} and {file.place} would both become {output}; rename one"
                )
            pieces[output] = Piece(span, source, version, output, outputs)
    return list(pieces.values())


def _model_version(model: Handle) -> str:
    file = Folder(model.location).entry()
    return _version(file) if file and file.size else model.version


def _version(file: Entry) -> str:
    """Return a file's hash. A large object is not downloaded for that, as its store dates every write."""
    if file.place.is_local or (file.size or 0) <= _SMALL_OBJECT_BYTES:
        return sha256_of(file.place)
    return f"{file.size} {(file.modified or 0) // 10**9}"


def _passing(test: Callable[[str], bool], names: Iterable[str]) -> list[str]:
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
    folders = [_path(place) if place.is_folder() else posixpath.dirname(_path(place)) for place in places]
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
