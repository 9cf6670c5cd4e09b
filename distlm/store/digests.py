"""Hash a file's content, and keep the hash of a large file in the user's cache until the file changes."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from distlm.store.folder import Folder

LARGE_BYTES = 2**24


def sha256_of(file: Folder) -> str:
    if not file.is_local or (status := os.stat(file.path)).st_size <= LARGE_BYTES:
        return _read_and_hash(file)
    # Tools such as `cp -p` restore the time of modification, but nothing can restore the time of change.
    stamp = f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distlm/digests")
    note = cache / hashlib.sha256(os.fsencode(file.identity)).hexdigest()
    with suppress(OSError, ValueError):
        digest, _, noted_stamp = note.read_text().partition(" ")
        if noted_stamp == stamp:
            return digest
    digest = _read_and_hash(file)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{digest} {stamp}")
    return digest


def _read_and_hash(file: Folder) -> str:
    digest = hashlib.sha256()
    with file.stream() as stream:
        while block := stream.read(2**22):
            digest.update(block)
    return digest.hexdigest()
