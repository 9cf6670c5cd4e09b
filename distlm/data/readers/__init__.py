"""Read records from files. Each format has a function that yields the rows of a span."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.readers import columns, delimited, jsonl, spans, text, warc
from distlm.data.readers.forms import judge
from distlm.data.readers.spans import JOINED, TREES, Reading, Row, Rows
from distlm.data.tokens import drop_marks
from distlm.errors import UserError


def _in_batches(read: Callable[[Reading], Iterator[Row | None]], reading: Reading) -> Iterator[Rows]:
    """Gather single rows. A reader yields None where a pipe's writer pauses."""
    records, sources, size = [], [], 0
    for row in read(reading):
        if row:
            record, cells = row
            records.append(record)
            sources.append(cells)
            size += sum(len(cell or "") + 1 for cell in (cells.values() if cells else [record]))
        if not row or size >= spans.BATCH_BYTES:
            yield Rows(pa.array(records, pa.large_string()), sources)
            records, sources, size = [], [], 0
    yield Rows(pa.array(records, pa.large_string()), sources)


_FORMATS: dict[str, Callable[[Reading], Iterator[Rows]]] = {
    "text": text.read_text,
    JOINED: text.read_text,
    "jsonl": jsonl.read,
    "parquet": columns.read_parquet,
    "arrow": columns.read_arrow,
    "kaldi": text.read_kaldi,
    "csv": partial(_in_batches, delimited.rows),
    "tsv": partial(_in_batches, delimited.rows),
    "warc": partial(_in_batches, warc.pages),
    "conllu": text.read_conllu,
    TREES: text.read_conllu,
}
TABLES = ("csv", "tsv", "jsonl", "parquet", "arrow")
"""These formats have columns, which `text_field` chooses among."""


def read_rows(reading: Reading) -> Iterator[Rows]:
    """Yield every row, about a mebibyte of text at a time."""
    config = reading.config
    judge(reading)
    span = reading.span
    if (config.joins_lines or config.wrap) and span.format != "text":
        setting = f"wrap={config.wrap}" if config.wrap else f"record={config.record}"
        cure = "drop it, or read the file with format=text"
        raise UserError(f"{setting} is for plain text, and {span.file.place} is not; {cure}")
    if span.format in (JOINED, "conllu"):  # The file may have been cut as lines, so its first span reads all.
        if span.start:
            return
        reading.span = replace(span, stop=None)
    yield from _FORMATS[span.format](reading)


def cells_in(rows: Rows) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Yield each good row of a table: its text, and all its cells by name. The reading must keep columns."""
    sources = rows.sources.to_pylist() if isinstance(rows.sources, pa.RecordBatch) else rows.sources
    for record, source in zip(rows.texts.to_pylist(), sources or (), strict=False):
        if source is not None:
            yield record, jsonl.values_in(source) if isinstance(source, str) else source


def read_records(reading: Reading) -> Iterator[pa.Array]:
    """Yield only the text of the rows, without marks around it. A record may be blank, but is never null."""
    for rows in read_rows(reading):
        records = rows.texts.drop_null()
        if reading.config.split_lines and reading.span.format != "text":
            records = lines_of(records).flatten()
        records, marked = drop_marks(records)
        reading.marked_records += marked
        yield records


def lines_of(records: pa.Array) -> pa.Array:
    return pc.split_pattern_regex(records, r"[\r\n]+")
