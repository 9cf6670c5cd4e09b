"""The first stage reads each piece of the input once, and tokenises it into parts."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from distlm import __version__
from distlm.config.schema import ReadingConfig
from distlm.corpus.dataset import fingerprint
from distlm.corpus.readers import read_records
from distlm.corpus.readers.spans import Reading, Skipped, Span
from distlm.corpus.tokenizers import Tokenizer
from distlm.errors import UserError
from distlm.preparation.hashing import measure_text, record_hashes, word_hashes
from distlm.preparation.parts import Part, store_part
from distlm.preparation.samples import Sample, Sampler
from distlm.runs.workspace import Workspace
from distlm.store.folder import Folder

PIECE_BYTES = 16 * 2**20
_PIECE_FILES = 500
_RECORD_BYTES = 16  # Even a blank record takes this much memory.
_SHOWN_DOUBTS = 5


def pieces(spans: list[Span], reading: ReadingConfig) -> Iterator[tuple[Span, ...]]:
    """Yield pieces of similar size in order, by cutting large files and grouping small ones."""
    piece, size = list[Span](), 0
    for span in (each for whole in spans for each in whole.cut(PIECE_BYTES, reading)):
        if piece and (size + span.text_bytes > PIECE_BYTES or len(piece) == _PIECE_FILES):
            yield tuple(piece)
            piece, size = [], 0
        piece.append(span)
        size += span.text_bytes
    if piece:
        yield tuple(piece)


@dataclass(frozen=True)
class Piece:
    spans: tuple[Span, ...]
    reading: ReadingConfig
    tokenizer: dict[str, Any]
    shares: dict[str, float]
    """Each split gets this share of the piece's records."""
    part_bytes: int

    @cached_property
    def key(self) -> str:
        """Fingerprint what the parts depend on. `skip_bad` matters only with bad records, so omit it."""
        spans = [
            (each.file.place.identity, each.file.size, each.file.modified, each.start, each.stop)
            for each in self.spans
        ]
        reading = asdict(self.reading) | {"skip_bad": None}
        return fingerprint([__version__, spans, reading, self.tokenizer, self.shares, self.part_bytes])


def describe_skipped(skipped: list[tuple[Span, Skipped]]) -> str:
    """Count the bad records of all these spans, and name the first."""
    span, first = skipped[0]
    return first._replace(records=sum(each.records for _, each in skipped)).describe(span)


@dataclass
class Findings:
    """This is what the scans of all pieces found."""

    parts: list[Part] = field(default_factory=list)
    skipped: list[tuple[Span, Skipped]] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    marked_records: int = 0

    def add(self, piece: Piece, result: dict[str, Any]) -> None:
        self.parts += [Part(*each) for each in result["parts"]]
        self.skipped += [
            (span, Skipped(*bad)) for span, bad in zip(piece.spans, result["skipped"], strict=True) if bad
        ]
        self.doubts += result["doubts"]
        samples = [Sample(*each) for each in result["samples"]]
        self.samples += samples if "train" in piece.shares else [each._replace(shown=[]) for each in samples]
        self.marked_records += result["marked_records"]

    def warnings(self) -> list[str]:
        """Describe the first few doubts, and then all the skipped records together."""
        doubts = self.doubts[:_SHOWN_DOUBTS]
        if len(self.doubts) > len(doubts):
            doubts.append(f"in all, {len(self.doubts):,} files may have been misread in such ways")
        return [*doubts, describe_skipped(self.skipped)] if self.skipped else doubts

    @property
    def skipped_records(self) -> int:
        return sum(each.records for _, each in self.skipped)


@dataclass(frozen=True)
class Scan:
    """This task scans one piece. Its result is for `Findings.add`."""

    work: Workspace
    piece: Piece

    @property
    def result(self) -> Folder:
        return self.work.pieces / f"{self.piece.key}.json"

    def __call__(self) -> Iterator[int]:
        tokenizer, folder = Tokenizer.load(self.work.own, self.piece.tokenizer), self.work.pieces
        readings, parts = [Reading(span, self.piece.reading) for span in self.piece.spans], []
        sampler = Sampler()
        for number, records in enumerate(self._gather_records(readings, sampler)):
            name = f"{self.piece.key}-{number}"
            # A retry must read a stream from its start, but need not tokenise the stored parts again.
            if folder.is_file(f"{name}.json"):
                stored = [Part(*each) for each in folder.get_json(f"{name}.json")]
            else:
                stored = list(self._store(name, tokenizer, records))
                folder.put_json(f"{name}.json", stored)
            parts += stored
            yield sum(part.tokens for part in stored)
        result = {
            "parts": parts,
            "skipped": [each.skipped for each in readings],
            "doubts": [each.doubt for each in readings if each.doubt],
            "samples": sampler.samples(self.piece.reading, tokenizer.name),
            "marked_records": sum(each.marked_records for each in readings),
        }
        self.result.put_json("", result)

    def _gather_records(self, readings: list[Reading], sampler: Sampler) -> Iterator[pa.Array]:
        batches, size = list[pa.Array](), 0
        for reading in readings:
            _check_unchanged(reading.span)
            for batch in read_records(reading):
                sampler.add(reading.span, batch)
                if size > self.piece.part_bytes:
                    records, batches, size = pa.concat_arrays(batches), [], 0
                    yield records
                batches.append(batch)
                size += batch.nbytes + _RECORD_BYTES * len(batch)
        if size:
            records, batches = pa.concat_arrays(batches), []
            yield records

    def _store(self, name: str, tokenizer: Tokenizer, records: pa.Array) -> Iterator[Part]:
        tokens, shares = tokenizer(records), self.piece.shares
        hashes, chosen = word_hashes(tokens.words), np.zeros(len(tokens.lengths), np.int64)
        if len(shares) > 1:
            points = record_hashes(tokens, hashes) / 2.0**64
            chosen = np.cumsum(list(shares.values()))[:-1].searchsorted(points, "right")
        for number, split in enumerate(shares):
            indices = tokens.indices[np.repeat(chosen == number, tokens.lengths)]
            is_kept = (chosen == number) & ((tokens.lengths > 0) | self.piece.reading.keep_blank)
            if len(lengths := tokens.lengths[is_kept]):
                sizes, text_hashes = measure_text(records.filter(is_kept))
                text = int(sizes.sum()), int(text_hashes.sum())
                yield store_part(
                    self.work.pieces, f"{name}-{split}", split, tokens.words, hashes, indices, lengths, text
                )


def _check_unchanged(span: Span) -> None:
    """Check that the file is as it was when the input was listed, perhaps on another node."""
    span.file.place.mark_reachable()
    if (now := span.file.place.entry()) is None or now.size != span.file.size:
        cure = "keep it unchanged, on storage that every node shares, or set workers=1"
        raise UserError(f"{span.file.place} {'has changed' if now else 'is not there'}; {cure}")
