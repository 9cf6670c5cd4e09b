"""Read the row groups of a Parquet file that belong to a span."""

import itertools
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from distlm.data.readers import spans
from distlm.data.readers.columns import batch_rows, empty_rows, longest_shared, rows_of, seekable
from distlm.data.readers.fields import column_of
from distlm.data.readers.spans import Reading, Rows, Span

_MAX_BATCH_ROWS = 4096
_NARROW_ROW_BYTES = 4096
_WIDEST_CHARACTER = 4


def read(reading: Reading) -> Iterator[Rows]:
    span, field, number = reading.span, reading.config.text_field, 1
    with reading.explain_damage(lambda: number), seekable(span) as source:
        file = span.file.place.with_retries(
            lambda: pq.ParquetFile(
                source, buffer_size=8 * spans.BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        )
        empty, name = empty_rows(reading, file.schema_arrow), column_of(file.schema_arrow.names, field) or ""
        if reading.keeps_columns:
            yield empty
        first, fields = 1, None if reading.keeps_columns else [name]
        paths = [
            leaf.path
            for leaf in file.schema
            if leaf.physical_type == "BYTE_ARRAY" and (not fields or f"{leaf.path}.".startswith(f"{name}."))
        ]
        probe = pq.ParquetFile(
            source, metadata=file.metadata, read_dictionary=paths, buffer_size=2**16, pre_buffer=False
        )
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        if (total := sum(each.num_rows for each in groups)) != file.metadata.num_rows:
            raise pa.ArrowInvalid("the footer's counts of rows disagree")
        for group, metadata in enumerate(groups):
            # A row group belongs to the span that is as far through the file as its first row is.
            offset = (first - 1) * (span.file.size or 0) // max(total, 1)
            number, first = first, first + metadata.num_rows
            if not metadata.num_rows or not span.start <= offset < (span.stop or offset + 1):
                continue
            row_bytes = _text_bytes(span, file, group, name)
            if row_bytes > 2 * _WIDEST_CHARACTER * spans.MAX_RECORD_CHARACTERS:
                for row in range(number, first):
                    reading.reject_as_long(row)
                yield Rows(pa.nulls(metadata.num_rows, pa.large_string()))
                continue
            row_bytes = row_bytes if fields else _row_bytes(metadata)
            shared_bytes = _shared_bytes(span, file, probe, group, paths)
            size = min(_MAX_BATCH_ROWS, batch_rows(row_bytes, shared_bytes))
            for batch in _batches(span, file, group, fields, size):
                yield from rows_of(reading, number, batch)
                number += len(batch)
            if number != first:
                raise pa.ArrowInvalid("a row group does not have the rows that the footer declares")


def _row_bytes(metadata: pq.RowGroupMetaData) -> int:
    return int(max(metadata.total_byte_size // metadata.num_rows, 0) + 1)


def _text_bytes(span: Span, file: pq.ParquetFile, group: int, name: str) -> int:
    """Estimate the mean size of a row's text. In narrow rows, the whole row's size is near enough."""
    metadata = file.metadata.row_group(group)
    if (whole := _row_bytes(metadata)) <= _NARROW_ROW_BYTES:
        return whole
    if whole <= spans.MAX_RECORD_CHARACTERS:
        # `metadata.column` aborts the process if the column's entry is damaged, but a read raises an error.
        span.file.place.with_retries(lambda: next(file.iter_batches(1, [group], [name], False), None))
    leaves = [at for at, each in enumerate(file.schema) if f"{each.path}.".startswith(f"{name}.")]
    size = sum(metadata.column(at).total_uncompressed_size for at in leaves)
    return int(max(size // metadata.num_rows, 0) + 1)


def _shared_bytes(
    span: Span, file: pq.ParquetFile, probe: pq.ParquetFile, group: int, paths: list[str]
) -> int:
    """Estimate how far a row may expand, because a row group's stated size counts a repeated value once.

    The probe reads columns as dictionaries, so the first row brings each column's whole dictionary with it.
    """

    def of_column(path: str) -> int:
        try:
            first = next(probe.iter_batches(1, [group], [path], False), None)
        except OSError as error:
            if "Not yet implemented" not in str(error):
                raise
            # Delta encoding has no dictionary, though a value may repeat the one before it.
            first = next(file.iter_batches(1, [group], [path], False), None)
            return first.nbytes if first else 0
        return sum(map(longest_shared, first.columns)) if first else 0

    return span.file.place.with_retries(lambda: sum(map(of_column, paths)))


def _gathered(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches, which one long value in a dictionary makes of its whole row group."""
    for first in batches:
        parts, size = [first], first.get_total_buffer_size()
        while size < spans.BATCH_BYTES // 2 and len(first) * len(parts) < _MAX_BATCH_ROWS:
            if (batch := next(batches, None)) is None:
                break
            parts.append(batch)
            size += batch.get_total_buffer_size()
        yield pa.concat_batches(parts) if len(parts) > 1 else first


def _batches(
    span: Span, file: pq.ParquetFile, group: int, fields: list[str] | None, size: int
) -> Iterator[pa.RecordBatch]:
    """Yield a row group's batches. A retry restarts the group, and skips those already yielded."""
    batches, yielded = None, 0

    def next_batch() -> pa.RecordBatch | None:
        nonlocal batches
        unbroken, batches = batches, None
        rest = unbroken or itertools.islice(
            _gathered(file.iter_batches(size, [group], fields, False)), yielded, None
        )
        batch = next(rest, None)
        batches = rest
        return batch

    while (batch := span.file.place.with_retries(next_batch)) is not None:
        yielded += 1
        yield batch
