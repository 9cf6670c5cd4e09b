"""Read the columnar formats: Parquet, Arrow's file (Feather), and the stream that `save_to_disk` writes.

Both give batches of Arrow columns. A batch's size is chosen before it is decoded, because a value that is
stored once may fill a great deal of memory when every row has its own copy.
"""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distlm.data.readers import spans
from distlm.data.readers.fields import (
    MISSING,
    are_tokens,
    column_of,
    is_list,
    no_such_field,
    not_text,
    paths_in,
    value_of,
)
from distlm.data.readers.spans import Reading, Rows, Span
from distlm.data.tokens import as_records, batch_ranges

_FILE_MARK = b"ARROW1"
_STRINGS = pa.string(), pa.large_string(), pa.string_view()
_MAX_BATCH_ROWS = 4096
_NARROW_ROW_BYTES = 4096
_WIDEST_CHARACTER = 4
_MOST_DECODED_BYTES = 2**22


def read_arrow(reading: Reading) -> Iterator[Rows]:
    number = 1
    with reading.explain_damage(lambda: number), _opened_arrow(reading.span) as (schema, batches):
        empty = _empty_rows(reading, schema)
        if reading.keeps_columns:
            yield empty
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts the offsets in a file, and would crash on damaged ones.
            size = _batch_rows(batch.nbytes // max(len(batch), 1), sum(map(_longest_shared, batch.columns)))
            for start in range(0, len(batch), size):
                yield from _rows_of(reading, number + start, batch.slice(start, size))
            number += len(batch)


@contextmanager
def _opened_arrow(span: Span) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    retry = span.file.place.with_retries
    with _seekable(span) as source:
        if retry(lambda: source.read_at(len(_FILE_MARK), 0)) == _FILE_MARK:
            file = retry(lambda: pa.ipc.open_file(source))
            yield file.schema, (retry(partial(file.get_batch, at)) for at in range(file.num_record_batches))
            return
        size, is_copy = source.size(), span.file.size is None or span.compression
        source.seek(0)
        # Unlike `source`, a span's stream goes on after a passing fault.
        with nullcontext(source) if is_copy else span.bytes() as content:
            # A damaged length could ask for more memory than there is.
            bounded = SimpleNamespace(read=lambda count: content.read(min(count, size)), closed=False)
            yield (stream := pa.ipc.open_stream(pa.PythonFile(bounded, "r"))).schema, stream


def read_parquet(reading: Reading) -> Iterator[Rows]:
    span, field, number = reading.span, reading.config.text_field, 1
    with reading.explain_damage(lambda: number), _seekable(span) as source:
        file = span.file.place.with_retries(
            lambda: pq.ParquetFile(
                source, buffer_size=8 * spans.BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        )
        empty, name = _empty_rows(reading, file.schema_arrow), column_of(file.schema_arrow.names, field) or ""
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
            size = min(_MAX_BATCH_ROWS, _batch_rows(row_bytes, shared_bytes))
            for batch in _batches(span, file, group, fields, size):
                yield from _rows_of(reading, number, batch)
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
        return sum(map(_longest_shared, first.columns)) if first else 0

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


def _empty_rows(reading: Reading, schema: pa.Schema) -> Rows:
    """Check that the text field is there, and return no rows, so that even an empty span has its columns."""
    field, batch = reading.config.text_field, pa.RecordBatch.from_pylist([], schema)
    if (cells := value_of(batch, field)) is MISSING:
        reading.refuse(1, no_such_field(field, paths_in(pa.struct(schema))))
    if schema.names.count(column_of(schema.names, field)) > 1:
        reading.refuse(1, f"two columns are named {field!r}; rename one")
    if pa.types.is_nested(cells.type) and not (is_list(cells.type) and cells.type.value_type in _STRINGS):
        reading.refuse(1, not_text(field, f"holds {cells.type}", cells.type))
    reading.columns.update(schema.names)
    return Rows(as_records([]), batch)


def _rows_of(reading: Reading, first: int, batch: pa.RecordBatch) -> Iterator[Rows]:
    """Yield a batch's rows, in parts if repeated values make its text much larger than was expected."""
    texts = _checked(reading, first, value_of(batch, reading.config.text_field))
    sizes = pc.binary_length(texts).fill_null(0).to_numpy()
    for start, stop in batch_ranges(sizes, 2 * spans.BATCH_BYTES):
        yield Rows(texts[start:stop], batch[start:stop])


def _batch_rows(mean_bytes: int, shared_bytes: int) -> int:
    """Return how many rows to decode at once, given a row's stored size and what sharing may add to it."""
    return min(spans.BATCH_BYTES // (mean_bytes + 1), _MOST_DECODED_BYTES // (shared_bytes + 1)) + 1


def _longest_shared(cells: pa.Array) -> int:
    """Estimate the most bytes that a row takes from values that are stored once, as in a dictionary."""
    if isinstance(cells, pa.StructArray):
        return sum(map(_longest_shared, cells.flatten()))
    if isinstance(cells, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _longest_shared(cells.values) * (len(cells.values) // max(len(cells), 1) + 1)
    if isinstance(cells, pa.StringViewArray | pa.BinaryViewArray) and len(cells):
        # Each view is four integers, of which the first is its length.
        lengths = np.frombuffer(cells.buffers()[1], np.int32, 4 * (cells.offset + len(cells)))[::4]
        return int(lengths.max()) if lengths.sum(dtype=np.int64) > cells.nbytes else 0
    if isinstance(cells, pa.DictionaryArray):
        with suppress(pa.ArrowNotImplementedError):  # Only text and bytes have lengths.
            return pc.max(pc.binary_length(cells.dictionary)).as_py() or 0
    return 0


def _checked(reading: Reading, first: int, cells: pa.Array) -> pa.Array:
    if is_list(cells.type):
        cells = cells.cast(pa.large_list(pa.large_string()))
        if (items := cells.flatten()).null_count or not are_tokens(items[:_MAX_BATCH_ROWS].to_pylist()):
            reading.refuse(
                first, not_text(reading.config.text_field, "holds lists of texts or nulls", cells.type)
            )
        cells = pc.binary_join(cells, pa.scalar(" ", pa.large_string()))
    records = pc.cast(cells, options=pc.CastOptions(pa.large_string(), allow_invalid_utf8=True))
    with suppress(pa.ArrowInvalid):
        records.validate(full=True)
        if (pc.max(pc.binary_length(records)).as_py() or 0) <= spans.MAX_RECORD_CHARACTERS:
            return records
    contents = enumerate(records.cast(pa.large_binary()).to_pylist(), first)
    return pa.array([_text(reading, number, content) for number, content in contents], pa.large_string())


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
