"""Read and write one file in blocks, each of which can be tried again after a passing fault."""

import io
import os
import re
import socket
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa

from distlm.errors import DistlmError

DRAFT_NAME = re.compile(r"\.draft-([0-9a-f]{8})-(\d+)-[0-9a-f]{8}")
_ABANDONED_SECONDS = 3600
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


class Draft:
    """A local file is written under a hidden name, as a draft, and is renamed when it is whole.

    A draft's name says which process writes it, so that a later one can remove what a killed one left.
    """

    def __init__(self, target: str, durable: bool) -> None:
        self._target, self._durable, self.size = Path(target), durable, 0
        self._path = self._target.parent / f".draft-{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"

    def write(self, content: bytes, is_last: bool) -> None:
        """Add to the draft. The last content makes it replace the target."""
        if not self.size:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(self._path.parent)
        with self._path.open("r+b" if self.size else "wb") as file:
            file.seek(self.size)
            self.size += file.write(content)
            if is_last and self._durable:
                file.flush()
                os.fsync(file.fileno())
        if is_last:
            self._path.replace(self._target)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


@cache
def _host() -> str:
    """Return a name for the processes that share their ids with this one. A container has its own."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{zlib.crc32(f'{socket.gethostname()} {psutil.boot_time():.0f} {namespace}'.encode()):08x}"


@lru_cache(maxsize=4096)
def _remove_abandoned(folder: Path) -> None:
    """Remove the drafts of dead processes, once for each folder. Another host's are judged by their age."""
    with suppress(OSError):
        for found in filter(None, map(DRAFT_NAME.fullmatch, os.listdir(folder))):
            with suppress(OSError):
                draft, host, pid = folder / found[0], found[1], int(found[2])
                is_old = time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS
                is_abandoned = not psutil.pid_exists(pid) if host == _host() else is_old
                if is_abandoned:
                    draft.unlink()
