"""The first stage reads each piece of the input once, and tokenises it into chunks."""

from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from distlm import __version__
from distlm.config.schema import ReadingConfig
from distlm.data.dataset import fingerprint
from distlm.data.preparation.parts import PIECES, Chunk, store_chunk
from distlm.data.preparation.samples import Sample, Sampler
from distlm.data.readers import read_records
from distlm.data.readers.spans import Reading, Skipped, Span
from distlm.data.tokenizers import Tokenizer
from distlm.data.workspace import Receipt, Receipts, Runner, Workspace
from distlm.errors import UserError

PIECE_BYTES = 16 * 2**20
_PIECE_FILES = 500
_RECORD_BYTES = 16  # Even a blank record takes this much memory.


def in_pieces(spans: list[Span], reading: ReadingConfig) -> Iterator[tuple[Span, ...]]:
    """Yield pieces of similar size in order, by cutting large files and grouping small ones."""
    piece, size = list[Span](), 0
    for span in (part for whole in spans for part in whole.cut(PIECE_BYTES, reading)):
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
            (span.file.place.identity, span.file.size, span.file.modified, span.start, span.stop)
            for span in self.spans
        ]
        reading = asdict(self.reading) | {"skip_bad": None}
        storing = [self.split, self.with_keys, self.chunk_bytes]
        return fingerprint([__version__, spans, reading, self.tokenizer, storing])


@dataclass
class Findings:
    """This is what the scans of all pieces found."""

    chunks: list[Chunk] = field(default_factory=list)
    skipped: list[tuple[Span, Skipped]] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    marked_records: int = 0

    def add(self, piece: Piece, receipt: Receipt) -> None:
        self.chunks += [Chunk(*stored) for stored in receipt["chunks"]]
        for span, skipped in zip(piece.spans, receipt["skipped"], strict=True):
            if skipped:
                self.skipped.append((span, Skipped(*skipped)))
        for sample in map(Sample._make, receipt["samples"]):
            self.samples.append(sample if piece.split == "train" else sample._replace(shown=[]))
        self.marked_records += receipt["marked_records"]


def describe_skipped(skipped: list[tuple[Span, Skipped]]) -> str:
    """Count the bad records of all these spans, and name the first."""
    span, first = skipped[0]
    return first._replace(records=sum(bad.records for _, bad in skipped)).describe(span)


def scan_pieces(work: Workspace, run: Runner, pieces: list[Piece], skip_bad: bool) -> Findings:
    def is_stale(key: str, receipt: Receipt) -> bool:
        return not skip_bad and any(receipt["skipped"])  # An earlier attempt was allowed to skip records.

    tasks = {piece.key: partial(_scan, work, piece) for piece in pieces}
    receipts = work.run_stage(run, "reading", tasks, Receipts(work.root / f"{PIECES}/reading"), is_stale)
    found = Findings()
    for piece in pieces:
        found.add(piece, receipts[piece.key])
    return found


def _scan(work: Workspace, piece: Piece) -> Generator[int, None, Receipt]:
    tokenizer, folder = Tokenizer.load(work.own, piece.tokenizer), work.root / PIECES
    readings, sampler, chunks = [Reading(span, piece.reading) for span in piece.spans], Sampler(), []
    for number, records in enumerate(_gather_records(readings, sampler, piece.chunk_bytes)):
        name = f"{piece.key}-{number}"
        # A retry must read a stream from its start, but need not tokenise the stored chunks again.
        if folder.is_file(f"{name}.json"):
            chunk = Chunk(*folder.get_json(f"{name}.json"))
        else:
            keep_blank = piece.reading.keep_blank
            chunk = store_chunk(folder, name, piece.split, records, tokenizer, keep_blank, piece.with_keys)
            folder.put_json(f"{name}.json", chunk)
        chunks.append(chunk)
        yield chunk.tokens
    return {
        "chunks": chunks,
        "skipped": [reading.skipped for reading in readings],
        "samples": list(sampler.samples(piece.reading, tokenizer.name)),
        "marked_records": sum(reading.marked_records for reading in readings),
    }


def _gather_records(readings: list[Reading], sampler: Sampler, chunk_bytes: int) -> Iterator[pa.Array]:
    batches, size = list[pa.Array](), 0
    for reading in readings:
        _check_unchanged(reading.span)
        for batch in read_records(reading):
            sampler.add(reading.span, batch)
            if size > chunk_bytes:
                records, batches, size = pa.concat_arrays(batches), [], 0
                yield records
            batches.append(batch)
            size += batch.nbytes + _RECORD_BYTES * len(batch)
    if size:
        records, batches = pa.concat_arrays(batches), []
        yield records


def _check_unchanged(span: Span) -> None:
    """Check that the file is as it was when the input was listed, perhaps on another node."""
    span.file.place.mark_reachable()
    if (now := span.file.place.entry()) is None or now.size != span.file.size:
        cure = "keep it unchanged, on storage that every node shares, or set workers=1"
        raise UserError(f"{span.file.place} {'has changed' if now else 'is not there'}; {cure}")
