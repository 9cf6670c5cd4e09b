"""Read records from files. Each format is a module whose `read` yields the rows of a span."""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import ReadingConfig
from distlm.corpus.marks import drop_marks
from distlm.corpus.readers import arrow, conllu, delimited, jsonl, kaldi, parquet, text
from distlm.corpus.readers.fields import MISSING, no_such_field, paths_in, value_of
from distlm.corpus.readers.spans import TREES, Reading, Rows
from distlm.errors import UserError

_FORMATS: dict[str, Callable[[Reading], Iterator[Rows]]] = {
    "text": text.read,
    "jsonl": jsonl.read,
    "parquet": parquet.read,
    "arrow": arrow.read,
    "kaldi": kaldi.read,
    "csv": delimited.read,
    "tsv": delimited.read,
    "conllu": conllu.read,
    TREES: conllu.read_trees,
}
TABLES = ("csv", "tsv", "jsonl", "parquet", "arrow")
"""These formats have columns, which `text_field` chooses among."""

log = logging.getLogger(__name__)


def read_rows(reading: Reading) -> Iterator[Rows]:
    """Yield every row, about a mebibyte of text at a time."""
    config = reading.config
    if (config.joins_lines or config.wrap) and reading.span.format != "text":
        setting = f"wrap={config.wrap}" if config.wrap else f"record={config.record}"
        cure = "drop it, or read the file with format=text"
        raise UserError(f"{setting} is for plain text, and {reading.span.file.place} is not; {cure}")
    if (reading.span.format, config.format) == ("text", "auto") and not config.joins_lines:
        return _text_or_json_lines(reading)
    return _FORMATS[reading.span.format](reading)


def _text_or_json_lines(reading: Reading) -> Iterator[Rows]:
    """Read a file whose name gives no format. Every span of it judges by the file's first lines."""
    span, batches = reading.span, text.read(reading)
    first = opening = list(itertools.islice(batches, 1))
    if span.start:
        whole = Reading(replace(span, start=0, stop=None), replace(reading.config, skip_bad=True))
        opening = list(itertools.islice(text.read(whole), 1))
    if objects := jsonl.first_objects(opening[0].texts) if opening else []:
        field, doubt = reading.config.text_field, "looks like JSON Lines, but is read as text"
        if field == ReadingConfig.text_field and all(value_of(each, field) is MISSING for each in objects):
            reading.note_doubt(1, f"this {doubt}, as {no_such_field(field, paths_in(objects[0]))}")
        elif span.file.size is None:  # A pipe cannot be read again.
            log.warning("%s %s; set format=jsonl", span.file.place, doubt)
        else:
            reading.span, reading.skipped = replace(span, format="jsonl"), None
            first, batches = [], jsonl.read(reading)
    yield from first
    yield from batches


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
