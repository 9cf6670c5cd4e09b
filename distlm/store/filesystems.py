"""Wrap Arrow's file systems with the retries that an object store needs."""

import io
import logging
import os
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from distlm.errors import Unreachable, UserError

Result = TypeVar("Result")

RETRY_SECONDS = 240.0
"""Retries stop after this long, which is less than the time that a worker waits for another."""

_IN_BUCKET = re.compile(r"((?:s3|gs|gcs)://(?:[^/?]*@)?([^/?]+))([^?]*)(\?.*)?", re.DOTALL)
_FROM_SERVICE = re.compile(r"AWS Error|google::cloud::Status")
_REFUSAL = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE|NO_SUCH_BUCKET|HTTP status (301|40[013])"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT"
)
_LONGEST_PAUSE_SECONDS = 2.0
_RETRYING = ContextVar[tuple["Volume", ...]]("repeating", default=())

log = logging.getLogger(__name__)


class Volume:
    """A volume is the local disks or a bucket. Each process connects with its own endpoint and keys."""

    def __init__(self, uri: str) -> None:
        self._uri, self.has_answered = uri, False
        self.is_local = not uri

    def __reduce__(self) -> tuple[Any, ...]:
        return _volume, (self._uri,)

    @cached_property
    def files(self) -> fs.FileSystem:
        return fs.LocalFileSystem() if self.is_local else fs.FileSystem.from_uri(self._uri)[0]

    def with_retries(self, action: Callable[[], Result], what: str) -> Result:
        """Run an action, and retry it through an outage. When calls nest, only the outermost retries.

        A service that has never answered is reported at once, because its address is probably wrong.
        """
        if self.is_local or self in _RETRYING.get():
            return action()
        outer = _RETRYING.set((*_RETRYING.get(), self))
        try:
            return self._retry(action, what)
        finally:
            _RETRYING.reset(outer)

    def _retry(self, action: Callable[[], Result], what: str) -> Result:
        deadline, pause = time.monotonic() + RETRY_SECONDS, 0.25
        while True:
            try:
                result = action()
            except FileNotFoundError:
                raise
            except OSError as error:
                self._raise_unless_retryable(error, what, deadline)
                if pause == 1:
                    log.warning("%s does not answer; trying again for %g s", what, RETRY_SECONDS)
                time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
                pause *= 2
            else:
                self.has_answered = True
                return result

    def _raise_unless_retryable(self, error: OSError, what: str, deadline: float) -> None:
        """Raise unless the error is an outage that is still worth waiting for."""
        reason = str(error)
        if not (found := _FROM_SERVICE.search(reason)):
            raise error
        reason = reason[found.start() :]
        if _REFUSAL.search(reason):
            raise UserError(f"{what} is refused ({reason}); check the bucket and the credentials") from error
        if not self.has_answered:
            cure = "check the network, and for S3 AWS_ENDPOINT_URL"
            raise UserError(f"{what} cannot be reached ({reason}); {cure}") from error
        if time.monotonic() > deadline:
            cure = "run the same command again when it is back"
            raise Unreachable(f"{what} has not answered for {RETRY_SECONDS:g} s ({reason}); {cure}")


class RetryingReader(io.RawIOBase):
    """This stream reads an object from an offset to its end, and retries through outages."""

    def __init__(
        self, file: pa.NativeFile, with_retries: Callable[[Callable[[], bytes]], bytes], offset: int
    ) -> None:
        self._file, self._with_retries, self._offset = file, with_retries, offset

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._with_retries(lambda: self._file.read_at(len(buffer), self._offset))
        buffer[: len(content)] = content
        self._offset += len(content)
        return len(content)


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
        if root.startswith("s3"):  # A small object then takes one request instead of three.
            query += f"{'&' if query else '?'}allow_delayed_open=true"
        volume = _volume(root + query)
        _ = volume.files  # Connecting now reports a bad option at once.
        return volume, bucket + key.rstrip("/")
    files, path = fs.FileSystem.from_uri(location)
    return _volume("" if isinstance(files, fs.LocalFileSystem) else location), path


@cache
def _volume(uri: str) -> Volume:
    return Volume(uri)
