"""Write and read distlm's own Parquet files."""

from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from distlm.errors import DamagedError
from distlm.store.folder import Folder

Groups = Callable[[pq.FileMetaData], Iterable[int]]


def as_parquet(table: pa.Table, group_rows: int | None = None, compression: str = "zstd") -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        row_group_size=group_rows,
        compression=compression,
        use_dictionary=False,
        use_byte_stream_split=[each.name for each in table.schema if pa.types.is_integer(each.type)],
        write_statistics=["bucket"],
        write_page_checksum=True,
    )
    return bytes(sink.getvalue())


def read_table(
    file: Folder, cure: str, columns: list[str] | None = None, groups: Groups | None = None
) -> pa.Table:
    """Read the whole file, or only the row groups that `groups` chooses."""

    def read() -> pa.Table:
        with file.open() as source:
            stored = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=True)
            chosen = groups(stored.metadata) if groups else range(stored.num_row_groups)
            return stored.read_row_groups(list(chosen), columns, use_threads=False)

    try:
        return file.with_retries(read)
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, MemoryError):
            raise
        raise DamagedError(f"{file} is missing or damaged; {cure}") from error
