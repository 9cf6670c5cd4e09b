"""Read and write whole objects in a folder, which may be at a path or a URI."""

import errno
import io
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

from distlm.errors import DamagedError, DistlmError, UserError
from distlm.store.filesystems import Result, RetryingReader, locate
from distlm.store.manifests import SCHEMAS
from distlm.store.shapes import check_shape

MANIFEST = "manifest.json"
FORMATS = {"data": 1, "model": 2, "run": 1, "sweep": 1}
"""Each kind of folder is written in this format. Every earlier format must remain readable."""

_READ_BYTES = 8 * 2**20
_TORN_READS = 3
_EVICTABLE = re.compile(r"/runtime_resources/(working_dir|py_modules)_files/")
_USER_INFO = re.compile(r"(?<=://)(?:[^\s?/]*:[^\s?]*|[^\s?/]+)@")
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
        return self._shown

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
    def identity(self) -> str:
        """Return a string that is the same however the location was spelled."""
        return os.path.realpath(self.path) if self._volume.is_local else self._shown.rstrip("/")

    def _at(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}" if name else self.path

    def with_retries(self, action: Callable[[], Result]) -> Result:
        """Run an action on this folder's storage, and retry it through an outage."""
        return self._volume.with_retries(action, self._shown)

    def mark_reachable(self) -> None:
        """Note that another process has reached this storage, so that no answer means an outage."""
        self._volume.has_answered = True

    def _info(self, name: str = "") -> fs.FileInfo:
        return self.with_retries(lambda: self._volume.files.get_file_info(self._at(name)))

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
        names = sorted(os.listdir(self.path)) if self._volume.is_local and self.is_folder() else found
        return [found.get(name) or Entry(self / name, False, 0, None) for name in names]

    def names(self) -> list[str]:
        return [info.base_name for info in self._listing()]

    def _listing(self) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, allow_not_found=True)
        found = self.with_retries(lambda: self._volume.files.get_file_info(selector))
        return sorted(found, key=lambda info: info.base_name)

    def open(self, name: str = "") -> pa.NativeFile:
        """Open a seekable reader. The caller must wrap its reads in `with_retries`."""
        return self.with_retries(lambda: self._volume.files.open_input_file(self._at(name)))

    def stream(self, offset: int = 0) -> io.BufferedReader:
        """Open this object for reading forwards only, which also works on a pipe."""
        if not self._volume.is_local:
            return io.BufferedReader(RetryingReader(self.open(), self.with_retries, offset), _READ_BYTES)
        file = Path(self.path).open("rb")  # noqa: SIM115
        if offset:
            file.seek(offset)
        return file

    def get(self, name: str, offset: int = 0) -> bytes:
        def read() -> bytes:
            with self._volume.files.open_input_file(self._at(name)) as source:
                source.seek(min(offset, source.size()))
                return bytes(source.read())

        return self.with_retries(read)

    def mapped(self, name: str) -> memoryview:
        """Return an object's bytes. A local file is mapped, so processes share it and read it on demand."""
        if not self._volume.is_local:
            return memoryview(self.get(name))
        with pa.memory_map(self._at(name)) as file:
            return memoryview(file.read_buffer()).toreadonly()

    def put(self, name: str, content: bytes, *, durable: bool = True) -> None:
        """Store an object atomically: a reader sees the old one or the new one, never a part.

        `durable=False` does not wait for the disk, and suits content that may be lost in a power cut.
        """
        self.put_chunks(name, lambda: [content], durable=durable)

    def put_chunks(self, name: str, chunks: Callable[[], Iterable[bytes]], *, durable: bool = True) -> None:
        """Store an object too large for memory, like `put`. `chunks` is called again on a retry."""
        if not self._volume.is_local:
            return self.with_retries(lambda: self._upload(name, chunks()))
        target = Path(self._at(name))
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
        with self._explain_full_disk(name):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as file:
                    file.writelines(chunks())
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

    def put_all(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            self.put(name, content)

    def _upload(self, name: str, chunks: Iterable[bytes]) -> None:
        with self._volume.files.open_output_stream(self._at(name), compression=None) as sink:
            sink.writelines(chunks)

    @contextmanager
    def _explain_full_disk(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            cure = "free some space, and run the same command again"
            raise DistlmError(f"the disk is full, so {self / name} cannot be written; {cure}") from error

    def append(self, name: str, content: bytes) -> None:
        """Append to an object. An object store cannot do that in place, so there it is rewritten."""
        if self._volume.is_local:
            with self._explain_full_disk(name), Path(self._at(name)).open("ab") as file:
                file.write(content)
        else:
            self.put(name, self.get(name) + content)

    def delete(self, name: str) -> None:
        """Remove an object, or a folder with all that it holds."""

        def remove() -> None:
            if self.is_file(name):
                self._volume.files.delete_file(self._at(name))
            elif self.exists(name):
                self._volume.files.delete_dir(self._at(name))

        self.with_retries(remove)

    def put_json(self, name: str, value: Any, *, durable: bool = True) -> None:
        self.put(name, json.dumps(value, indent=1).encode() + b"\n", durable=durable)

    def get_json(self, name: str) -> Any:
        for _ in range(_TORN_READS):  # A read can tear, as an object store takes two requests for it.
            with suppress(ValueError):
                return json.loads(self.get(name))
        raise DamagedError(f"{self / name} is damaged: it is not valid JSON")

    def kind(self) -> str | None:
        """Return the kind that the manifest names, or None without one. A newer format is refused."""
        return self._kind_of(self.get_json(MANIFEST) if self.is_file(MANIFEST) else None)

    def manifest(self, kind: str) -> dict[str, Any]:
        """Return the folder's manifest, after checking its kind, its format and the type of every entry."""
        manifest = self.get_json(MANIFEST)
        if (found := self._kind_of(manifest)) != kind:
            what = f"a {found} folder" if found else "something else"
            raise DamagedError(f"{self} is not a distlm {kind} folder: its {MANIFEST} describes {what}")
        check_shape(manifest, SCHEMAS[kind], self / MANIFEST)
        return dict(manifest)

    def _kind_of(self, manifest: Any) -> str | None:
        match manifest:
            case {"kind": str(kind), "format": int(number)} if kind in FORMATS:
                if number > FORMATS[kind]:
                    raise UserError(f"{self} has format {number}, from a newer distlm; upgrade distlm")
                return kind
        return None


def _entry(place: Folder, info: fs.FileInfo) -> Entry:
    return Entry(place, info.type == fs.FileType.Directory, info.size, info.mtime_ns)


def _join(location: str, name: str) -> str:
    base, mark, query = location.partition("?") if "://" in location else (location, "", "")
    return f"{base.rstrip('/')}/{name}{mark}{query}"
