"""Read a file forwards, and go on from the same place after a passing fault."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from distlm.errors import DistlmError

_MOST_BYTES = 2**23  # Left alone, `readall` would make a request for every 8 KiB.


class Reader(io.RawIOBase):
    """This stream reads from an offset to the file's end. `request` runs each read, and retries it."""

    def __init__(
        self, open_file: Callable[[], pa.NativeFile], request: Callable[[Any], Any], offset: int, name: str
    ) -> None:
        self._open_file, self._request, self._offset, self._name = open_file, request, offset, name
        opened = request(open_file)
        self._file: pa.NativeFile | None = opened
        self._size: int = opened.size()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._offset)) <= 0:  # GCS refuses a read at the end.
            return 0
        content = self._request(lambda: self._read(count))
        buffer[: len(content)] = content
        self._offset += len(content)
        return len(content)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(min(_MOST_BYTES, self._size)), b""))

    def close(self) -> None:
        self._file = None
        super().close()

    def _read(self, count: int) -> bytes:
        file, self._file = self._file, None  # A retry opens the file afresh, as its handle may be stale.
        file = file or self._open_file()
        with suppress(FileNotFoundError):  # On GCS, an open file is tied to one version.
            if file.size() == self._size:
                content: bytes = file.read_at(count, self._offset)
                self._file = file
                return content
        raise DistlmError(f"{self._name} has changed while it was read; run the same command again")
