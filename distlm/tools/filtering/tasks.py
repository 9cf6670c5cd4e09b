"""The tasks of `score --out`. Each takes one large piece of the input, or a bundle of small ones."""

import hashlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distlm.data.dataset import fingerprint
from distlm.data.readers import read_rows
from distlm.data.readers.spans import Reading, Rows
from distlm.errors import UserError
from distlm.scoring.scorer import Scores, join_scores
from distlm.store.folder import Folder
from distlm.store.threads import in_threads
from distlm.tools.filtering import results
from distlm.tools.filtering.files import Job, Piece
from distlm.tools.filtering.report import Tally, bins_of
from distlm.tools.filtering.resume import SCORES, StoredScores
from distlm.tools.filtering.selection import Bounds

BUNDLE_BYTES = 2**18

_FILE_BYTES = 2**10
"""Each file counts as this much more text, which limits the number of files in a bundle."""
_GROUP_ROWS = 2**14
"""Ranking reads a group of stored scores in each of its threads, so this limits its memory."""
_COPIED_BYTES = 2**23
_SPOOLED_BYTES = 2**20

Batch = list[tuple[int, Rows]]
"""A batch has the rows that are scored together, with the number of their piece in the task."""


def bundles(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """Divide pieces among tasks. The division depends neither on the workers nor on an interruption."""
    found, bundle, size = [], [], 0
    for piece in pieces:
        if piece.span.text_bytes >= BUNDLE_BYTES // 2:
            found.append([piece])
            continue
        bundle.append(piece)
        size += piece.span.text_bytes + _FILE_BYTES
        if size >= BUNDLE_BYTES:
            found.append(bundle)
            bundle, size = [], 0
    return [*found, bundle] if bundle else found


@dataclass(frozen=True)
class ScoreTask:
    """This task stores its records' scores, so that the whole corpus can be ranked before any is written."""

    job: Job
    pieces: list[Piece]

    def __call__(self) -> Iterator[int]:
        """Yield token counts as progress."""
        job, name = self.job, f"{fingerprint([(piece.name, piece.origin) for piece in self.pieces])}.parquet"
        with _written_whole(job.tables, [name]) as files, pq.ParquetWriter(files[name], SCORES) as writer:
            for batch in _batches(job, _readings(job, self.pieces)):
                scores = yield from _score(job, batch)
                numbers = np.repeat([at for at, _ in batch], [len(rows.texts) for _, rows in batch])
                writable = [results.writable_rows(rows, self.pieces[at].span) for at, rows in batch]
                ranked = np.where(np.concatenate(writable), getattr(scores, job.columns.ranked), np.nan)
                writer.write_table(pa.table([numbers, ranked, *scores], schema=SCORES), _GROUP_ROWS)
        receipts = {}
        for number, piece in enumerate(self.pieces):
            receipts[piece.name] = {"origin": piece.origin, "table": name, "number": number}
        job.scored.put(receipts)


@dataclass(frozen=True)
class WriteTask:
    """This task writes the records within each part's bounds. It scores them unless scores are stored."""

    job: Job
    pieces: list[Piece]
    bounds: list[Bounds]
    stored: StoredScores | None = None

    def __call__(self) -> Iterator[int]:
        """Yield token counts as progress."""
        job, readings = self.job, _readings(self.job, self.pieces)
        tallies = [Tally.empty(len(self.bounds)) for _ in self.pieces]
        names = [name for piece in self.pieces for name in piece.outputs]
        with _written_whole(job.out, names) as files:
            with ExitStack() as stack:
                writers = [
                    [stack.enter_context(_writer(job, piece, files[name])) for name in piece.outputs]
                    for piece in self.pieces
                ]
                yield from self._write_all(readings, writers, tallies)
            receipts = {}
            for piece, tally, reading in zip(self.pieces, tallies, readings, strict=True):
                tally.warnings = reading.warnings()
                outputs = {name: _sha256(files[name]) for name in piece.outputs}
                receipts[piece.name] = {
                    "origin": piece.origin,
                    "bounds": self.bounds,
                    "tally": vars(tally),
                    "outputs": outputs,
                }
            job.written.put(receipts)  # This goes before the outputs, so that a kill leaves none unknown.

    def _write_all(
        self, readings: list[Reading], writers: list[list[results.Write]], tallies: list[Tally]
    ) -> Iterator[int]:
        take_stored = self.stored.reader() if self.stored else None
        for batch in _batches(self.job, readings):
            edges = [0, *itertools.accumulate(len(rows.texts) for _, rows in batch)]
            if take_stored:
                scores = take_stored(edges[-1])
                if len(scores.tokens) < edges[-1]:
                    _require_unchanged(self.pieces)
                yield int(scores.tokens.sum())
            else:
                scores = yield from _score(self.job, batch)
            for (at, rows), (first, stop) in zip(batch, itertools.pairwise(edges), strict=True):
                own = Scores(*(column[first:stop] for column in scores))
                self._write(self.pieces[at], rows, own, writers[at], tallies[at])
        if take_stored:
            _require_unchanged(self.pieces)

    def _write(
        self, piece: Piece, rows: Rows, scores: Scores, writers: list[results.Write], tally: Tally
    ) -> None:
        values, writable = getattr(scores, self.job.columns.ranked), results.writable_rows(rows, piece.span)
        parts = [np.flatnonzero(self.job.selection.mask(bounds, values) & writable) for bounds in self.bounds]
        for write, kept in zip(writers, parts, strict=True):
            write(rows, scores, kept)
        tally.count(scores.tokens, bins_of(self.job.columns.ranked, values[writable]), parts)


def _readings(job: Job, pieces: list[Piece]) -> list[Reading]:
    job.work.check()
    return [Reading(piece.span, job.reading, keeps_columns=True) for piece in pieces]


def _batches(job: Job, readings: list[Reading]) -> Iterator[Batch]:
    """Yield a lone piece a batch at a time, or a whole bundle as one batch."""

    def checked_rows(at: int) -> Iterator[tuple[int, Rows]]:
        for rows in read_rows(readings[at]):
            if taken := [name for name in job.columns.names if name in readings[at].columns]:
                raise UserError(
                    f"{readings[at].span.file.place} already has a column {taken[0]!r}; "
                    "name the new ones apart with --prefix, as in --prefix lm_"
                )
            yield at, rows

    if len(readings) == 1:
        yield from ([each] for each in checked_rows(0))
    elif batch := list(itertools.chain(*in_threads(lambda at: list(checked_rows(at)), range(len(readings))))):
        yield batch


def _score(job: Job, batch: Batch) -> Generator[int, None, Scores]:
    parts = []
    scorer, against = (
        replace(each, device=job.reading.device).open() if each else None for each in (job.model, job.against)
    )
    assert scorer
    for part in scorer.of_rows(pa.concat_arrays([rows.texts for _, rows in batch]), job.reading, against):
        parts.append(part)
        yield int(part.tokens.sum())
    return join_scores(parts)


def _require_unchanged(pieces: list[Piece]) -> None:
    files = [piece.span.file for piece in pieces]
    for file, now in zip(files, in_threads(lambda file: file.place.entry(), files), strict=True):
        # An object store may list times in milliseconds, and give a single object's in whole seconds.
        times = file.modified, (file.modified or 0) // 10**9 * 10**9
        if not now or now.size != file.size or now.modified not in times:
            raise UserError(f"{file.place} has changed since it was scored; run the same command again")


def _writer(job: Job, piece: Piece, file: IO[bytes]) -> AbstractContextManager[results.Write]:
    if piece.span.is_columnar:
        return results.parquet(file, job.columns)
    return results.json_lines(file, job.columns, piece.name, job.reading.text_field)


def _sha256(file: IO[bytes]) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


@contextmanager
def _written_whole(folder: Folder, names: Sequence[str]) -> Iterator[dict[str, IO[bytes]]]:
    """Yield a temporary file for each name, and store them in the folder only if the block ends well."""

    def chunks(name: str) -> Iterator[bytes]:
        files[name].seek(0)
        return iter(partial(files[name].read, _COPIED_BYTES), b"")

    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {
            name: stack.enter_context(SpooledTemporaryFile(_SPOOLED_BYTES)) for name in names
        }
        yield files
        list(in_threads(lambda name: folder.put_chunks(name, partial(chunks, name)), names))
