"""Take the text from batches of Arrow columns, for the readers of Parquet and of Arrow's own formats."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.readers import spans
from distlm.data.readers.fields import MISSING, column_of, no_such_field, not_text, paths_in, value_of
from distlm.data.readers.spans import Reading, Rows, Span

_MOST_DECODED_BYTES = 2**22


@contextmanager
def seekable(span: Span) -> Iterator[pa.NativeFile]:
    """Open the file for seeking, through a copy if need be. A `.parquet.gz` may be plain Parquet."""
    if span.file.size is not None:
        with span.file.place.open() as source:
            if not span.compression or span.file.place.with_retries(lambda: source.read_at(4, 0)) == b"PAR1":
                yield source
                return
    with tempfile.TemporaryFile() as copy, span.bytes() as stream:
        shutil.copyfileobj(stream, copy)
        yield pa.PythonFile(copy, mode="r")


def empty_rows(reading: Reading, schema: pa.Schema) -> Rows:
    """Check that the text field is there, and return no rows, so that even an empty span has its columns."""
    field, batch = reading.config.text_field, pa.RecordBatch.from_pylist([], schema)
    if (cells := value_of(batch, field)) is MISSING:
        reading.refuse(1, no_such_field(field, paths_in(pa.struct(schema))))
    if schema.names.count(column_of(schema.names, field)) > 1:
        reading.refuse(1, f"two columns are named {field!r}; rename one")
    if pa.types.is_nested(cells.type):
        reading.refuse(1, not_text(field, f"holds {cells.type}", cells.type))
    reading.columns.update(schema.names)
    return Rows(pa.array([], pa.large_string()), batch)


def rows_of(reading: Reading, first: int, batch: pa.RecordBatch) -> Iterator[Rows]:
    """Yield a batch's rows, in parts if repeated values make its text much larger than was expected."""
    texts = _checked(reading, first, value_of(batch, reading.config.text_field))
    sizes = pc.binary_length(texts).fill_null(0).to_numpy()
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // (2 * spans.BATCH_BYTES))) + 1
    for start, stop in itertools.pairwise([0, *cuts.tolist(), len(texts)]):
        yield Rows(texts[start:stop], batch[start:stop])


def batch_rows(mean_bytes: int, shared_bytes: int) -> int:
    """Return how many rows to decode at once, given a row's stored size and what sharing may add to it."""
    return min(spans.BATCH_BYTES // (mean_bytes + 1), _MOST_DECODED_BYTES // (shared_bytes + 1)) + 1


def longest_shared(cells: pa.Array) -> int:
    """Estimate the most bytes that a row takes from values that are stored once, as in a dictionary."""
    if isinstance(cells, pa.StructArray):
        return sum(map(longest_shared, cells.flatten()))
    if isinstance(cells, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return longest_shared(cells.values) * (len(cells.values) // max(len(cells), 1) + 1)
    if isinstance(cells, pa.StringViewArray | pa.BinaryViewArray) and len(cells):
        # Each view is four integers, of which the first is its length.
        lengths = np.frombuffer(cells.buffers()[1], np.int32, 4 * (cells.offset + len(cells)))[::4]
        return int(lengths.max()) if lengths.sum(dtype=np.int64) > cells.nbytes else 0
    if isinstance(cells, pa.DictionaryArray):
        with suppress(pa.ArrowNotImplementedError):  # Only text and bytes have lengths.
            return pc.max(pc.binary_length(cells.dictionary)).as_py() or 0
    return 0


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
