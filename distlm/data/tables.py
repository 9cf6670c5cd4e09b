"""Write and read distlm's own Parquet files."""

from collections.abc import Callable, Iterable, Iterator
from operator import methodcaller
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distlm.errors import DamagedError
from distlm.store.filesystems import may_pass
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
        use_byte_stream_split=[column.name for column in table.schema if pa.types.is_integer(column.type)],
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

        def read(stored: pq.ParquetFile) -> pa.Table:
            chosen = groups(stored.metadata) if groups else range(stored.num_row_groups)
            return stored.read_row_groups(list(chosen), columns, use_threads=False)

        return self._request(read)

    def in_parts(self, columns: list[str], groups_at_once: int = 1) -> Iterator[pa.Table]:
        """Yield the whole file, a few row groups at a time."""
        groups = range(self._request(lambda stored: stored.num_row_groups))
        for first in groups[::groups_at_once]:
            chosen = groups[first : first + groups_at_once]
            yield self._request(methodcaller("read_row_groups", chosen, columns, use_threads=False))

    def _request(self, action: Callable[[pq.ParquetFile], Any]) -> Any:
        """Run an action on the open file, with retries. Tell damage from a fault of the storage."""

        def attempt() -> Any:
            stored, self._opened = self._opened, None  # After a failure, a retry opens the file afresh.
            # Buffering joins requests, but on Arrow's own threads, which a hung disk would hold for ever.
            stored = stored or pq.ParquetFile(
                self._file.open(), page_checksum_verification=True, pre_buffer=not self._file.is_local
            )
            result = action(stored)
            self._opened = stored if self._stays_open else None
            return result

        try:
            return self._file.read_listed(attempt) if self._is_listed else self._file.with_retries(attempt)
        except (OSError, pa.ArrowException) as error:
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            is_system = isinstance(error, MemoryError) or getattr(error, "errno", None) or may_pass(error)
            if is_system and not is_missing:  # That says nothing about the file's content.
                raise
            fault = f"is missing or damaged; {self._cure}"
            if is_missing and self._is_listed:
                fault = "is missing, though the manifest lists it; put it back, or prepare the data again"
            raise DamagedError(f"{self._file} {fault}") from error


def read_table(
    file: Folder, cure: str, columns: list[str] | None = None, groups: Groups | None = None
) -> pa.Table:
    return TableFile(file, cure).read(columns, groups)
