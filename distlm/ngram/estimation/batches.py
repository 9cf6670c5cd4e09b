"""Tasks pass arrays to each other as Arrow files, from which one batch can be read without the others."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from distlm.store.folder import Folder
from distlm.store.threads import in_threads

Batch = Mapping[str, np.ndarray]


def write_batches(file: Folder, batches: Iterable[Batch]) -> None:
    tables = [pa.record_batch(dict(each)) for each in batches]

    def chunks() -> Iterator[bytes]:
        """Hand over each batch's bytes at once, so that the whole file is never in memory."""
        with pa.ipc.new_file(written := io.BytesIO(), tables[0].schema) as writer:
            for table in tables:
                writer.write_batch(table)
                yield written.getvalue()
                written.truncate(written.seek(0))
        yield written.getvalue()

    file.put_chunks("", chunks)


def read_batch(file: Folder, number: int) -> Batch:
    def read() -> pa.RecordBatch:
        with file.open() as source:
            return pa.ipc.open_file(source).get_batch(number)

    batch = file.with_retries(read)
    return {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.schema.names}


def read_joined(files: Sequence[Folder], number: int, names: Sequence[str]) -> Batch:
    """Return some columns of the same batch of each file, one after another."""
    found = list(in_threads(lambda file: read_batch(file, number), files))
    return {name: np.concatenate([each[name] for each in found]) for name in names}
