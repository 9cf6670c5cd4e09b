"""Write and read distlm's own Parquet files."""

from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from distlm.errors import DamagedError
from distlm.store.faults import may_pass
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


class TableFile:
    """This reads a Parquet file. It can keep the file open, as opening takes an object store two requests."""

    def __init__(self, file: Folder, cure: str, stays_open: bool = False, is_listed: bool = False) -> None:
        """A file that the manifest beside it lists is waited for when it is missing."""
        self._file, self._cure, self._stays_open, self._is_listed = file, cure, stays_open, is_listed
        self._opened: pq.ParquetFile | None = None

    def read(self, columns: list[str] | None = None, groups: Groups | None = None) -> pa.Table:
        """Read the whole file, or only the row groups that `groups` chooses."""

        def read() -> pa.Table:
            stored, self._opened = self._opened, None  # After a failure, a retry opens the file afresh.
            # Buffering joins requests, but on Arrow's own threads, which a hung disk would hold for ever.
            stored = stored or pq.ParquetFile(
                self._file.open(), page_checksum_verification=True, pre_buffer=not self._file.is_local
            )
            chosen = groups(stored.metadata) if groups else range(stored.num_row_groups)
            table = stored.read_row_groups(list(chosen), columns, use_threads=False)
            self._opened = stored if self._stays_open else None
            return table

        try:
            return self._file.read_listed(read) if self._is_listed else self._file.with_retries(read)
        except (OSError, pa.ArrowException) as error:
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            if is_missing and self._is_listed:
                cure = "put it back, or prepare the data again"
                raise DamagedError(
                    f"{self._file} is missing, though the manifest lists it; {cure}"
                ) from error
            is_from_system = (
                isinstance(error, MemoryError) or getattr(error, "errno", None) or may_pass(error)
            )
            if is_from_system and not is_missing:  # That says nothing about the file's content.
                raise
            raise DamagedError(f"{self._file} is missing or damaged; {self._cure}") from error


def read_table(
    file: Folder, cure: str, columns: list[str] | None = None, groups: Groups | None = None
) -> pa.Table:
    return TableFile(file, cure).read(columns, groups)
