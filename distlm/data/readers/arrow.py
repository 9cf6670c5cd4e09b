"""Read Arrow's IPC formats: the stream that Hugging Face's `save_to_disk` writes, and the file (Feather)."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pyarrow as pa

from distlm.data.readers.columns import batch_rows, empty_rows, longest_shared, rows_of, seekable
from distlm.data.readers.spans import Reading, Rows, Span

_FILE_MARK = b"ARROW1"


def read(reading: Reading) -> Iterator[Rows]:
    number = 1
    with reading.explain_damage(lambda: number), _opened(reading.span) as (schema, batches):
        empty = empty_rows(reading, schema)
        if reading.keeps_columns:
            yield empty
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts the offsets in a file, and would crash on damaged ones.
            size = batch_rows(batch.nbytes // max(len(batch), 1), sum(map(longest_shared, batch.columns)))
            for start in range(0, len(batch), size):
                yield from rows_of(reading, number + start, batch.slice(start, size))
            number += len(batch)


@contextmanager
def _opened(span: Span) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    retry = span.file.place.with_retries
    with seekable(span) as source:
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
