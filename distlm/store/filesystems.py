"""Wrap Arrow's file systems with retries and deadlines, and hide the ways in which they differ.

Their errors are sorted into those that may pass, which are worth a retry, and those that last.
"""

import errno
import itertools
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from distlm.errors import DistlmError, Unreachable, UserError
from distlm.store.threads import in_background

Result = TypeVar("Result")

RETRY_SECONDS = 240.0
"""Retries stop after this long, which is less than the time that a worker waits for another."""
DEADLINE_SECONDS = 240.0
"""A small request that has taken this long is presumed to hang."""
MISSING_SECONDS = 30.0
"""A file that should exist is looked for this long."""

_CLEANUP_SECONDS = 15.0  # Having just given up on a volume, do not wait as long again to save and clean up.
_SLOWEST_BYTES_PER_SECOND = 2**20
_POLL_SECONDS, _WARNING_POLLS = 0.5, 30
_LONGEST_PAUSE_SECONDS = 1.0
_ONE_REQUEST_BYTES, _UPLOADING_BYTES = 2**22, 2**26
_IN_BUCKET = re.compile(r"((?:s3|gs|gcs)://(?:[^/?]*@)?([^/?]+))([^?]*)(\?.*)?", re.DOTALL)
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_")
_RETRYING = ContextVar[tuple["Volume", ...]]("retrying", default=())
_TIMED = ContextVar[tuple["Volume", ...]]("timed", default=())

_PASSING_NAMES = """
    EIO ESTALE ETIMEDOUT EAGAIN EREMOTEIO ENOLINK ECOMM ENOTCONN ECONNABORTED ECONNREFUSED ECONNRESET
    EHOSTDOWN EHOSTUNREACH ENETDOWN ENETRESET ENETUNREACH
"""
_PASSING = {getattr(errno, name) for name in _PASSING_NAMES.split() if hasattr(errno, name)}
_QUOTED_ERRNO = re.compile(r"\[errno (\d+)\]")
_FROM_SERVICE = re.compile(r"(?:AWS Error|google::cloud::Status).*", re.DOTALL)
_REFUSAL = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE|NO_SUCH_BUCKET|HTTP status (301|40[013])"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT"
)
_BUSY = re.compile(
    r"SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|HTTP status (429|50[0234])"
    r"|Status\((RESOURCE_EXHAUSTED|INTERNAL|UNAVAILABLE)(?!.*CURL)",
    re.DOTALL,
)

log = logging.getLogger(__name__)


class Volume:
    """A volume is the local disks or a bucket. Each process connects with its own endpoint and keys."""

    def __init__(self, uri: str) -> None:
        self._uri, self.has_answered, self._gave_up_at = uri, False, -math.inf
        self.is_local = not uri
        self._is_s3 = uri.startswith("s3:")
        self._is_gcs = uri.startswith(("gs:", "gcs:"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _volume, (self._uri,)

    @cached_property
    def files(self) -> fs.FileSystem:
        if self._is_s3:  # A small object then takes one request instead of three.
            return self._connect("allow_delayed_open", "true")
        if self._is_gcs:  # Left alone, Google's client retries in silence for 15 minutes.
            return self._connect("retry_limit_seconds", "2")
        return fs.LocalFileSystem() if self.is_local else fs.FileSystem.from_uri(self._uri)[0]

    @cached_property
    def _files_for_large(self) -> fs.FileSystem:
        """With a delayed open, S3 would store an empty object if the start of a large upload failed."""
        return self._connect("allow_delayed_open", "false") if self._is_s3 else self.files

    def _connect(self, option: str, default: str) -> fs.FileSystem:
        added = "" if option in self._uri else f"{'&' if '?' in self._uri else '?'}{option}={default}"
        return fs.FileSystem.from_uri(self._uri + added)[0]

    def listing(self, path: str) -> list[fs.FileInfo]:
        """List a folder. On GCS, only a recursive listing shows a folder that has no marker object."""
        found = self.files.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=self._is_gcs))
        if not self._is_gcs:
            return list(found)
        children = {}
        for info in found:
            name, slash, _ = info.path[len(path) + 1 :].partition("/")
            children[name] = fs.FileInfo(f"{path}/{name}", fs.FileType.Directory) if slash else info
        return [info for name, info in children.items() if name]

    def open(self, path: str) -> pa.NativeFile:
        file = self.files.open_input_file(path)
        if file.closed:  # On GCS this makes a second request, and says no more than that it failed.
            raise OSError(errno.ESTALE, "it was replaced or cut off while it was opened")
        return file

    def upload(self, path: str, content: bytes) -> None:
        """Store content that is all at hand, as Arrow commits a stream even if it is left by an exception."""
        files = self.files if len(content) <= _ONE_REQUEST_BYTES else self._files_for_large
        with files.open_output_stream(path, compression=None) as sink:
            for start in range(0, len(content), _UPLOADING_BYTES):
                if start:
                    sink.flush()  # Arrow holds a copy of whatever it has yet to send.
                sink.write(memoryview(content)[start : start + _UPLOADING_BYTES])

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):  # GCS ends by deleting the folder's marker, which may not exist.
            match self.files.get_file_info(path).type:
                case fs.FileType.Directory:
                    self.files.delete_dir(path)
                case fs.FileType.File | fs.FileType.Unknown:
                    self.files.delete_file(path)

    def retry(self, action: Callable[[], Result], what: str, must_exist: bool = False) -> Result:
        """Run an action, and retry it through passing faults. When calls nest, only the outermost retries."""
        if self in _RETRYING.get():
            return action()
        started, patience = time.monotonic(), self._patience(RETRY_SECONDS)
        for attempt in itertools.count():
            try:
                with self._inside(_RETRYING):
                    result = action()
                break
            except (OSError, pa.ArrowException) as error:
                waited, is_missing = time.monotonic() - started, isinstance(error, FileNotFoundError)
                self.has_answered |= is_missing
                if mistake := service_mistake(error, what, self.has_answered):
                    raise mistake from error
                if not (may_pass(error) or (must_exist and is_missing and waited < MISSING_SECONDS)):
                    raise
                if waited > patience:
                    raise self._give_up(what, patience, _reason(error)) from error
                if attempt == 2:
                    fault = "is missing" if is_missing else "does not answer"
                    seconds = MISSING_SECONDS if is_missing else patience
                    log.warning("%s %s; trying again for %g s", what, fault, seconds)
            time.sleep(min(0.25 * (attempt + 1), _LONGEST_PAUSE_SECONDS))
        self.has_answered = True
        return result

    def with_deadline(self, action: Callable[[], Result], what: str, size: int = 0) -> Result:
        """Run an action that moves about `size` bytes, and give up if it hangs.

        A hung action is not repeated, because its write could still arrive after a later one.
        """
        if self in _TIMED.get():
            return action()
        with self._inside(_TIMED):
            running = in_background(action)
        seconds = self._patience(DEADLINE_SECONDS) + size // _SLOWEST_BYTES_PER_SECOND
        # Counting polls rather than seconds keeps a process that was suspended from blaming the storage.
        for poll in range(math.ceil(seconds / _POLL_SECONDS)):
            if wait([running], _POLL_SECONDS).done:
                return running.result()
            if poll == _WARNING_POLLS + size // _SLOWEST_BYTES_PER_SECOND:
                log.warning("%s does not answer; waiting for up to %g s", what, seconds)
        raise self._give_up(what, seconds, "a request hangs")

    def _patience(self, seconds: float) -> float:
        is_cleaning_up = time.monotonic() - self._gave_up_at < 2 * _CLEANUP_SECONDS
        return min(seconds, _CLEANUP_SECONDS) if is_cleaning_up else seconds

    def _give_up(self, what: str, seconds: float, reason: str) -> Unreachable:
        self._gave_up_at, cure = time.monotonic(), "run the same command again when it is back"
        return Unreachable(f"{what} has not answered for {seconds:g} s ({reason}); {cure}")

    @contextmanager
    def _inside(self, volumes: ContextVar[tuple["Volume", ...]]) -> Iterator[None]:
        outer = volumes.set((*volumes.get(), self))
        try:
            yield
        finally:
            volumes.reset(outer)


def locate(location: str) -> tuple[Volume, str]:
    """Split a path or a URI into its volume and the path within it. Bucket keys are not unescaped."""
    if "://" not in location:
        return _volume(""), os.path.abspath(os.path.expanduser(location))
    if found := _IN_BUCKET.fullmatch(location):
        root, bucket, key, query = found.groups("")
        if ":" in bucket:
            raise ValueError(
                "a bucket's name has no colon; put an endpoint or credentials in the environment"
            )
        volume = _volume(root + query)
        _ = volume.files  # Connecting now reports a bad option at once.
        return volume, bucket + key.rstrip("/")
    files, path = fs.FileSystem.from_uri(location)
    return _volume("" if isinstance(files, fs.LocalFileSystem) else location), path


def _volume(uri: str) -> Volume:
    """Share one connection, until the program changes the endpoint or the keys in its environment."""
    names = [name for name in os.environ if name.startswith(_CLOUD_VARIABLES)] if uri else []
    return _shared_volume(uri, frozenset((name, os.environ[name]) for name in names))


@cache
def _shared_volume(uri: str, environment: frozenset[tuple[str, str]]) -> Volume:
    return Volume(uri)


def may_pass(error: Exception) -> bool:
    """Say whether a disk or a service has failed in a way that the same request may not meet again."""
    if isinstance(error, FileNotFoundError):
        return False
    if found := _FROM_SERVICE.search(str(error)):
        return not _REFUSAL.search(found[0])
    quoted = _QUOTED_ERRNO.search(str(error))  # Parquet's reader keeps only the text of some errors.
    return (int(quoted[1]) if quoted else getattr(error, "errno", None)) in _PASSING


def _reason(error: Exception) -> str:
    found = _FROM_SERVICE.search(str(error))
    return found[0] if found else str(error)


def service_mistake(error: Exception, what: str, has_answered: bool) -> UserError | None:
    """Explain a service's refusal. One that has never answered probably has the wrong address."""
    if isinstance(error, FileNotFoundError) or not _FROM_SERVICE.search(str(error)):
        return None
    if not may_pass(error):
        return UserError(f"{what} is refused ({_reason(error)}); check the bucket and the credentials")
    if has_answered or _BUSY.search(_reason(error)):
        return None
    cure = "check the network, and the endpoint in the URI or AWS_ENDPOINT_URL"
    return UserError(f"{what} cannot be reached ({_reason(error)}); {cure}")


def unwritable(error: OSError, what: str) -> DistlmError | None:
    """Explain why a disk takes no writes, if that is what the error says."""
    match error.errno:
        case errno.ENOSPC | errno.EDQUOT:
            cure = "free some space, and run the same command again"
            return DistlmError(f"the disk is full, so {what} cannot be written; {cure}")
        case errno.EROFS:
            cure = "mount it for writing, or use a folder elsewhere"
            return UserError(f"{what} cannot be written, as its file system is read-only; {cure}")
        case errno.EACCES | errno.EPERM:
            cure = "change the folder's permissions, or use another"
            return UserError(f"{what} cannot be written, as permission is denied; {cure}")
    return None
