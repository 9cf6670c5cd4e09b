"""Read the row groups of a Parquet file that belong to a span."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distlm.corpus.readers import spans
from distlm.corpus.readers.spans import Reading, Rows, Span

_MAX_BATCH_ROWS = 4096
_WIDEST_CHARACTER = 4


def read(reading: Reading) -> Iterator[Rows]:
    span, field, number = reading.span, reading.config.text_field, 1
    with reading.explain_damage(lambda: number), _seekable(span) as source:
        file = span.file.place.with_retries(
            lambda: pq.ParquetFile(
                source, buffer_size=8 * spans.BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        )
        column, first, fields = _column(reading, file), 1, None if reading.keeps_columns else [field]
        if reading.keeps_columns:  # Even a span without rows must report its columns.
            reading.columns.update(file.schema_arrow.names)
            yield Rows(pa.array([], pa.large_string()), pa.RecordBatch.from_pylist([], file.schema_arrow))
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        total = sum(each.num_rows for each in groups)
        for group, metadata in enumerate(groups):
            # A row group belongs to the span that is as far through the file as its first row is.
            offset = (first - 1) * (span.file.size or 0) // max(total, 1)
            number, first = first, first + metadata.num_rows
            if not metadata.num_rows or not span.start <= offset < (span.stop or offset + 1):
                continue
            row_bytes = metadata.column(column).total_uncompressed_size // metadata.num_rows + 1
            if row_bytes > 2 * _WIDEST_CHARACTER * spans.MAX_RECORD_CHARACTERS:
                for row in range(number, first):
                    reading.reject_as_long(row)
                yield Rows(pa.nulls(metadata.num_rows, pa.large_string()))
                continue
            row_bytes = row_bytes if fields else metadata.total_byte_size // metadata.num_rows + 1
            size = min(_MAX_BATCH_ROWS, spans.BATCH_BYTES // row_bytes + 1)
            for batch in _batches(span, file, group, fields, size):
                yield Rows(_checked(reading, number, batch.column(field)), batch)
                number += len(batch)


@contextmanager
def _seekable(span: Span) -> Iterator[pa.NativeFile]:
    """Open the file for seeking, through a copy if need be. A `.parquet.gz` may be plain Parquet."""
    if span.file.size is not None:
        with span.file.place.open() as source:
            if not span.compression or span.file.place.with_retries(lambda: source.read_at(4, 0)) == b"PAR1":
                yield source
                return
    with tempfile.TemporaryFile() as copy, span.bytes() as stream:
        shutil.copyfileobj(stream, copy)
        yield pa.PythonFile(copy, mode="r")


def _column(reading: Reading, file: pq.ParquetFile) -> int:
    field, schema = reading.config.text_field, file.schema_arrow
    if schema.names.count(field) != 1:
        reading.refuse(1, reading.no_such_field(schema.names))
    if pa.types.is_nested(kind := schema.field(field).type):
        reading.refuse(1, f"{field!r} holds {kind}, not text; check text_field")
    return [column.path for column in file.schema].index(field)


def _batches(
    span: Span, file: pq.ParquetFile, group: int, fields: list[str] | None, size: int
) -> Iterator[pa.RecordBatch]:
    """Yield a row group's batches. A retry restarts the group, and skips those already yielded."""
    batches, yielded = None, 0

    def next_batch() -> pa.RecordBatch | None:
        nonlocal batches
        unbroken, batches = batches, None
        rest = unbroken or itertools.islice(file.iter_batches(size, [group], fields, False), yielded, None)
        batch = next(rest, None)
        batches = rest
        return batch

    while (batch := span.file.place.with_retries(next_batch)) is not None:
        yielded += 1
        yield batch


def _checked(reading: Reading, first: int, cells: pa.Array) -> pa.Array:
    records = pc.cast(cells, options=pc.CastOptions(pa.large_string(), allow_invalid_utf8=True))
    with suppress(pa.ArrowInvalid):
        records.validate(full=True)
        if (pc.max(pc.binary_length(records)).as_py() or 0) <= spans.MAX_RECORD_CHARACTERS:
            return records
    contents = enumerate(records.cast(pa.large_binary()).to_pylist(), first)
    return pa.array([_text(reading, *each) for each in contents], pa.large_string())


def _text(reading: Reading, number: int, content: bytes | None) -> str | None:
    try:
        record = (content or b"").decode()
    except UnicodeDecodeError:
        reading.reject(number, "not valid UTF-8; mend the file")
        return None
    if len(record) > spans.MAX_RECORD_CHARACTERS:
        reading.reject_as_long(number)
        return None
    return record
