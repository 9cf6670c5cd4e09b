"""A local file is written under a hidden name, as a draft, and is renamed when it is whole.

A draft's name says which process writes it, so that a later one can remove what a killed one left.
"""

import os
import re
import socket
import time
import uuid
import zlib
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import psutil

DRAFT_NAME = re.compile(r"\.draft-([0-9a-f]{8})-(\d+)-[0-9a-f]{8}")
_ABANDONED_SECONDS = 3600


class Draft:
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
                is_old = time.time() - (folder / found[0]).stat().st_mtime > _ABANDONED_SECONDS
                if not psutil.pid_exists(int(found[2])) if found[1] == _host() else is_old:
                    (folder / found[0]).unlink()
