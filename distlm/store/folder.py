"""Read and write whole objects in a folder, which may be at a path or a URI."""

import errno
import io
import json
import mmap
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

from distlm.errors import DamagedError, DistlmError, UserError
from distlm.store import manifests
from distlm.store.filesystems import Result, locate, unwritable
from distlm.store.manifests import MANIFEST as MANIFEST
from distlm.store.streams import Draft, Reader
from distlm.tables import printable

_BLOCK_BYTES = 8 * 2**20
_SMALL_BYTES = 2**16
_TORN_READS = 3
_EVICTABLE = re.compile(r"/runtime_resources/(working_dir|py_modules)_files/")
_USER_INFO = re.compile(r"(?<=://)(?!anonymous@[\w.-]+(?:[/?\s]|$))(?:[^\s?/]*:[^\s?]*|[^\s?/]+)@")
_SECRET_PARAMETER = re.compile(r"(?i)([?&;][\w-]*(?:pass|pwd|secret|token|key|sig)[\w-]*=)[^&;\s]*")


def redact(text: str) -> str:
    """Return `text` with the credentials of any URI in it masked."""
    return _SECRET_PARAMETER.sub(r"\1***", _USER_INFO.sub("***@", text))


class Entry(NamedTuple):
    """An entry describes an object or a folder. The size of a folder or a pipe is None."""

    place: "Folder"
    is_folder: bool
    size: int | None
    modified: int | None


class Folder:
    """A folder holds objects by name. Names may contain slashes, and nothing exists until it is put."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        location = os.fspath(location)
        self._shown = redact(location)
        try:
            self._volume, self.path = locate(location)
        except (ValueError, OSError) as error:
            raise UserError(f"cannot open {self}: {error}") from error
        self.location = self.path if self._volume.is_local else location
        """This names the folder from any working directory. Unlike `str()`, it may hold credentials."""

    @classmethod
    def for_output(cls, location: str | os.PathLike[str], option: str = "--out") -> "Folder":
        """Open a folder to write to. A file, or a folder that Ray will delete, is refused."""
        folder = cls(location)
        if folder.is_file():
            raise UserError(f"{folder} is a file; give {option} a folder")
        if folder._volume.is_local and _EVICTABLE.search(os.path.realpath(folder.location) + "/"):
            raise UserError(
                f"{folder} is inside the job's working folder, which Ray deletes; "
                "give an absolute path on shared storage, or a URI"
            )
        return folder

    def __str__(self) -> str:
        return printable(self._shown)

    def __truediv__(self, name: str) -> "Folder":
        child = object.__new__(Folder)
        child.__dict__.update(self.__dict__)
        child.path = self._at(name)
        child._shown, child.location = _join(self._shown, name), _join(self.location, name)
        return child

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return self._volume.is_local

    @property
    def identity(self) -> str:
        """Return a string that is the same however the location was spelled."""
        return os.path.realpath(self.path) if self._volume.is_local else self._shown.rstrip("/")

    def _at(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}" if name else self.path

    def with_retries(self, action: Callable[[], Result], size: int = 0) -> Result:
        """Run a request for about `size` bytes on this storage, with retries and a deadline."""
        return self._retry(partial(self._volume.with_deadline, action, self._shown, size))

    def _retry(self, action: Callable[[], Result]) -> Result:
        """Retry with no deadline. A deadline takes a thread, which costs more than a tiny local request."""
        return self._volume.retry(action, self._shown)

    def read_listed(self, read: Callable[[], Result]) -> Result:
        """Read this file, which a manifest beside it lists, and wait a little for it if it is missing."""

        def attempt() -> Result:
            try:
                return read()
            except FileNotFoundError as error:
                manifest = self._volume.files.get_file_info(f"{posixpath.dirname(self.path)}/{MANIFEST}")
                if manifest.type == fs.FileType.NotFound:  # A disk that is being mounted again looks so.
                    raise OSError(errno.ESTALE, "its whole folder is missing") from error
                raise

        timed = partial(self._volume.with_deadline, attempt, self._shown)
        return self._volume.retry(timed, self._shown, must_exist=True)

    def mark_reachable(self) -> None:
        """Note that another process has reached this storage, so that no answer means an outage."""
        self._volume.has_answered = True

    def _info(self, name: str = "") -> fs.FileInfo:
        request = self._retry if self.is_local else self.with_retries
        return request(lambda: self._volume.files.get_file_info(self._at(name)))

    def is_file(self, name: str = "") -> bool:
        return bool(self._info(name).type == fs.FileType.File)

    def is_folder(self, name: str = "") -> bool:
        return bool(self._info(name).type == fs.FileType.Directory)

    def exists(self, name: str = "") -> bool:
        return bool(self._info(name).type != fs.FileType.NotFound)

    def entry(self) -> Entry | None:
        info = self._info()
        return None if info.type == fs.FileType.NotFound else _entry(self, info)

    def entries(self) -> list[Entry]:
        """List the folder by name. Dangling links are included, although Arrow leaves them out."""
        found = {info.base_name: _entry(self / info.base_name, info) for info in self._listing()}
        is_on_disk = self.is_local and self.is_folder()
        names = sorted(self.with_retries(lambda: os.listdir(self.path))) if is_on_disk else found
        return [found.get(name) or Entry(self / name, False, 0, None) for name in names]

    def names(self) -> list[str]:
        return [info.base_name for info in self._listing()]

    def _listing(self) -> list[fs.FileInfo]:
        found = self.with_retries(lambda: self._volume.listing(self.path))
        return sorted(found, key=lambda info: info.base_name)

    def open(self, name: str = "") -> pa.NativeFile:
        """Open a seekable reader. The caller must wrap its reads in `with_retries`."""
        return self.with_retries(partial(self._volume.open, self._at(name)))

    def stream(self, offset: int = 0) -> io.BufferedReader:
        """Open this object for reading forwards only. That works on a pipe too, which may wait for ever."""
        size = self._info().size if self.is_local else None
        if self.is_local and not size:  # This is a pipe, a device, or a file that does not know its size.
            file = Path(self.path).open("rb")  # noqa: SIM115
            if offset:
                file.seek(offset)
            return file
        request = self._retry if size and size <= _SMALL_BYTES else self.with_retries
        reader = Reader(partial(self._volume.open, self.path), request, offset, str(self))
        return io.BufferedReader(reader, min(size, _BLOCK_BYTES // 8) if size else _BLOCK_BYTES)

    def get(self, name: str, offset: int = 0) -> bytes:
        file = self / name if name else self

        def read_if_small() -> tuple[pa.NativeFile, int, bytes | None]:
            source = file.open()
            size = max(source.size() - offset, 0)
            return source, size, read(source, size) if size <= 4 * _BLOCK_BYTES else None

        def read(source: pa.NativeFile, size: int) -> bytes:
            with source:
                try:
                    return bytes(source.read_at(size, offset)) if size else b""  # GCS refuses an empty read.
                except FileNotFoundError as error:  # On GCS, an open file is tied to one version.
                    raise OSError(errno.ESTALE, "it was replaced while it was read") from error

        def attempt() -> bytes:
            source, size, content = file.with_retries(read_if_small)
            return file.with_retries(partial(read, source, size), size) if content is None else content

        return file._retry(attempt)

    def mapped(self, name: str) -> memoryview:
        """Return an object's bytes. A local file is mapped, so processes share it and read it on demand."""
        if not self._volume.is_local:
            return memoryview(self.get(name))
        with self.with_retries(lambda: pa.memory_map(self._at(name))) as file:
            return memoryview(file.read_buffer()).toreadonly()

    def put(self, name: str, content: bytes, *, durable: bool = True) -> None:
        """Store an object atomically: a reader sees the old one or the new one, never a part.

        `durable=False` does not wait for the disk, and suits content that may be lost in a power cut.
        """
        file = self / name if name else self
        if self.is_local:
            file._write(lambda: [(content, True)], durable, times_small=True)
        else:
            file.with_retries(partial(self._volume.upload, file.path, content), len(content))

    def put_chunks(self, name: str, chunks: Callable[[], Iterable[bytes]], *, durable: bool = True) -> None:
        """Store an object too large for memory, like `put`. `chunks` may be called again on a retry."""
        if self.is_local:
            return (self / name if name else self)._write(
                lambda: _in_blocks(chunks()), durable, times_small=False
            )
        # An upload cannot be taken back, so it starts only when all of the content is at hand.
        with self._explain_unwritable(f"a copy of {self} in TMPDIR"), tempfile.TemporaryFile() as copy:
            copy.writelines(chunks())
            copy.flush()
            content: Any = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ) if copy.tell() else b""
        self.put(name, content)

    def put_all(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            self.put(name, content)

    def _write(
        self, blocks: Callable[[], Iterable[tuple[bytes, bool]]], durable: bool, times_small: bool
    ) -> None:
        """Write this local file from blocks, of which the last is marked. Making them has no deadline.

        Nor has a small file without `times_small`, as a command may write very many of those.
        """

        def attempt() -> None:
            draft = Draft(self.path, durable)
            try:
                for block, is_last in blocks():
                    unsynced = len(block) + draft.size * is_last
                    if is_last and unsynced <= _SMALL_BYTES and not times_small:
                        draft.write(block, is_last)
                    else:
                        self.with_retries(partial(draft.write, block, is_last), unsynced)
            except BaseException:
                with suppress(OSError, DistlmError):
                    self.with_retries(draft.discard)
                raise

        with self._explain_unwritable(str(self)):
            self._retry(attempt)

    @staticmethod
    @contextmanager
    def _explain_unwritable(what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if explained := unwritable(error, what):
                raise explained from error
            raise

    def append(self, name: str, content: bytes) -> None:
        """Append to a local file. `LogFile` can also do so on an object store."""
        assert self.is_local
        path, start = Path(self._at(name)), self.with_retries(partial(self._info, name)).size or 0

        def write() -> None:
            with path.open("ab") as file:
                file.truncate(start)  # An attempt that failed may have written a part.
                file.write(content)

        with self._explain_unwritable(str(self / name)):
            self.with_retries(write)

    def delete(self, name: str) -> None:
        """Remove an object, or a folder with all that it holds."""
        path = self._at(name).rstrip("/")
        with self._explain_unwritable(str(self)):
            self.with_retries(partial(self._volume.remove, path))

    def put_json(self, name: str, value: Any, *, durable: bool = True) -> None:
        self.put(name, json.dumps(value, indent=1).encode() + b"\n", durable=durable)

    def get_json(self, name: str) -> Any:
        for _ in range(_TORN_READS):  # A read can tear, as an object store takes two requests for it.
            with suppress(ValueError):
                return json.loads(self.get(name))
        raise DamagedError(f"{self / name} is damaged: it is not valid JSON")

    def kind(self) -> str | None:
        """Return the kind that the manifest names, or None without one. A newer format is refused."""
        return manifests.kind_of(self.get_json(MANIFEST), self) if self.is_file(MANIFEST) else None

    def manifest(self, kind: str) -> dict[str, Any]:
        """Return the folder's manifest, after checking its kind, its format and the type of every entry."""
        return manifests.checked(self.get_json(MANIFEST), kind, self)


def _in_blocks(chunks: Iterable[bytes]) -> Iterator[tuple[Any, bool]]:
    """Join small chunks, so that there are few writes. Yield each block, and whether it is the last."""
    held = bytearray()
    for chunk in chunks:
        if len(held) + len(chunk) <= _BLOCK_BYTES // 8:
            held += memoryview(chunk)
        else:
            yield from ((block, False) for block in (held, chunk) if len(block))
            held = bytearray()
    yield held, True


def _entry(place: Folder, info: fs.FileInfo) -> Entry:
    return Entry(place, info.type == fs.FileType.Directory, info.size, info.mtime_ns)


def _join(location: str, name: str) -> str:
    base, mark, query = location.partition("?") if "://" in location else (location, "", "")
    return f"{base.rstrip('/')}/{name}{mark}{query}"
