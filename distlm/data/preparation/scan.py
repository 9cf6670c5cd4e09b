"""The first stage reads each piece of the input once, and tokenises it into chunks."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distlm import __version__
from distlm.config.schema import ReadingConfig
from distlm.data.dataset import fingerprint
from distlm.data.preparation.parts import Chunk, Part, store_chunk
from distlm.data.preparation.samples import Sample, Sampler
from distlm.data.readers import read_records
from distlm.data.readers.spans import Reading, Skipped, Span
from distlm.data.tokenizers import Tokenizer
from distlm.data.workspace import Workspace
from distlm.errors import UserError
from distlm.store.folder import Folder

PIECE_BYTES = 16 * 2**20
_PIECE_FILES = 500
_RECORD_BYTES = 16  # Even a blank record takes this much memory.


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
    split: str
    with_keys: bool
    """The keys are needed only to find copies of held-out records."""
    chunk_bytes: int

    @cached_property
    def key(self) -> str:
        """Fingerprint what the chunks depend on. `skip_bad` matters only with bad records, so omit it."""
        spans = [
            (each.file.place.identity, each.file.size, each.file.modified, each.start, each.stop)
            for each in self.spans
        ]
        reading = asdict(self.reading) | {"skip_bad": None}
        storing = [self.split, self.with_keys, self.chunk_bytes]
        return fingerprint([__version__, spans, reading, self.tokenizer, storing])


def describe_skipped(skipped: list[tuple[Span, Skipped]]) -> str:
    """Count the bad records of all these spans, and name the first."""
    span, first = skipped[0]
    return first._replace(records=sum(each.records for _, each in skipped)).describe(span)


@dataclass
class Findings:
    """This is what the scans of all pieces found."""

    chunks: list[Chunk] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    """The chunks are later divided into these."""
    skipped: list[tuple[Span, Skipped]] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    marked_records: int = 0

    def add(self, piece: Piece, result: dict[str, Any]) -> None:
        self.chunks += [Chunk(*stored) for stored in result["chunks"]]
        self.skipped += [
            (span, Skipped(*bad)) for span, bad in zip(piece.spans, result["skipped"], strict=True) if bad
        ]
        samples = [Sample(*each) for each in result["samples"]]
        self.samples += samples if piece.split == "train" else [each._replace(shown=[]) for each in samples]
        self.marked_records += result["marked_records"]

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
        readings, chunks = [Reading(span, self.piece.reading) for span in self.piece.spans], []
        sampler = Sampler()
        for number, records in enumerate(self._gather_records(readings, sampler)):
            name = f"{self.piece.key}-{number}"
            # A retry must read a stream from its start, but need not tokenise the stored chunks again.
            if folder.is_file(f"{name}.json"):
                chunk = Chunk(*folder.get_json(f"{name}.json"))
            else:
                chunk = self._store(name, tokenizer, records)
                folder.put_json(f"{name}.json", chunk)
            chunks.append(chunk)
            yield chunk.tokens
        result = {
            "chunks": chunks,
            "skipped": [each.skipped for each in readings],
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
                if size > self.piece.chunk_bytes:
                    records, batches, size = pa.concat_arrays(batches), [], 0
                    yield records
                batches.append(batch)
                size += batch.nbytes + _RECORD_BYTES * len(batch)
        if size:
            records, batches = pa.concat_arrays(batches), []
            yield records

    def _store(self, name: str, tokenizer: Tokenizer, records: pa.Array) -> Chunk:
        """Store the records. The text says which are blank, so the splits are the same for any tokenizer."""
        keep_blank, texts = self.piece.reading.keep_blank, pc.utf8_trim_whitespace(records)
        if not keep_blank and (is_filled := pc.not_equal(texts, "")).false_count:
            records, texts = records.filter(is_filled), texts.filter(is_filled)
        tokens = tokenizer(records)
        keys = store_chunk(self.work.pieces, name, texts, tokens, keep_blank, self.piece.with_keys)
        return Chunk(name, self.piece.split, len(texts), len(tokens.indices), keys)


def _check_unchanged(span: Span) -> None:
    """Check that the file is as it was when the input was listed, perhaps on another node."""
    span.file.place.mark_reachable()
    if (now := span.file.place.entry()) is None or now.size != span.file.size:
        cure = "keep it unchanged, on storage that every node shares, or set workers=1"
        raise UserError(f"{span.file.place} {'has changed' if now else 'is not there'}; {cure}")
