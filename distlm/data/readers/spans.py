"""Divide files into spans, each for one reader, and handle the bad records in them."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import pyarrow as pa

from distlm.config.schema import ReadingConfig
from distlm.data.readers.compression import COMPRESSIONS, DAMAGE
from distlm.errors import UserError
from distlm.store.folder import Entry

MAX_RECORD_CHARACTERS = 2**24
USUAL_WRAP = 5000
SKIPPING_CURE = ", or skip such records with skip_bad=true"
AS_LINES = "or set format=text to take its lines as they are"
BATCH_BYTES = 2**20
TREES = "trees"
"""`prepare` reads CoNLL-U in this format under `contexts=tree`."""
JOINED = "joined"
"""This is the format of plain text whose lines are found to need joining."""

_FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("tsv", "tab"), "tsv"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("wet", "warc"), "warc"),
    "csv": "csv",
    "conllu": "conllu",
}
_CURES = {
    **dict.fromkeys(("zip", "tar", "tgz", "7z", "rar"), "unpack it"),
    **dict.fromkeys(("xlsx", "xls", "ods"), "save it as CSV"),
    **dict.fromkeys(("doc", "docx", "odt", "pdf", "rtf"), "save it as plain text"),
}
_SHARD_NUMBER = re.compile(r"[-.]\d+(-of-\d+)?(?=$|\.)")  # An example is rows.jsonl-00001-of-00008.gz.
_TYPICAL_COMPRESSION = 4
_START_BYTES = 2**16
_DAMAGE = (
    *(OSError, EOFError, UnicodeDecodeError, *DAMAGE),
    *(pa.ArrowInvalid, pa.ArrowKeyError, pa.ArrowNotImplementedError),
)
_POINTER_SIZES, _POINTER = range(50, 146), b"version https://git-lfs"

Row = tuple[str | None, dict[str, Any] | None]
"""This is a row's text and its cells by name. A bad row has neither."""


@dataclass(frozen=True)
class Span:
    """A span holds the lines or row groups that start in a byte range. Without `stop`, it is the file."""

    file: Entry
    format: str
    compression: str | None
    start: int = 0
    stop: int | None = None

    @classmethod
    def of(cls, file: Entry, config: ReadingConfig) -> "Span":
        if file.size in _POINTER_SIZES and file.place.get("").startswith(_POINTER):
            raise UserError(f"{file.place} is a Git LFS pointer; fetch its file with `git lfs pull`")
        suffixes = ["", *_SHARD_NUMBER.sub("", file.place.name.lower()).split(".")[1:]]
        compression = suffixes.pop() if suffixes[-1] in COMPRESSIONS else None
        if config.format != "auto":
            return cls(file, config.format, compression)
        if cure := _CURES.get(suffixes[-1]):
            raise UserError(f"{file.place} is a .{suffixes[-1]} file, which distlm does not read; {cure}")
        return cls(file, _FORMATS.get(suffixes[-1], "text"), compression)

    @property
    def is_columnar(self) -> bool:
        """Say whether the rows come as batches of Arrow columns."""
        return self.format in ("parquet", "arrow")

    @property
    def text_bytes(self) -> int:
        """Estimate how many bytes of text the span holds."""
        expansion = _TYPICAL_COMPRESSION if self.compression or self.format == "parquet" else 1
        return ((self.stop or self.file.size or 0) - self.start) * expansion

    def cut(self, text_bytes: int, config: ReadingConfig) -> list["Span"]:
        """Cut the span into even ones of at most `text_bytes`, if a reader can start in mid-file."""
        is_utf_8 = codecs.lookup(config.encoding).name.startswith("utf-8")
        by_line = self.format in ("text", "jsonl") and not config.joins_lines and is_utf_8
        count, size = -(-self.text_bytes // text_bytes), self.file.size or 0
        if count < 2 or self.compression or not (by_line or self.format == "parquet"):
            return [self]
        return [replace(self, start=size * at // count, stop=size * (at + 1) // count) for at in range(count)]

    @contextmanager
    def bytes(self) -> Iterator[io.BufferedReader]:
        """Open the span's lines as a decompressed stream."""
        with self.file.place.stream(max(self.start - 1, 0)) as stream:
            if self.compression:
                yield COMPRESSIONS[self.compression].open(stream)
            elif self.stop is None:
                yield stream
            else:
                yield io.BufferedReader(_WholeLines(stream, self.start, self.stop))

    def place_of(self, number: int) -> str:
        """Name a line (counted from the span's start) or a row for a message. This may read the file."""
        if self.is_columnar or self.format == "warc":
            return f"{self.file.place}, row {number}"
        if self.start:
            with replace(self, start=0, stop=self.start).bytes() as stream:
                number += sum(block.count(b"\n") for block in iter(lambda: stream.read(BATCH_BYTES), b""))
        return f"{self.file.place}, line {number}"


class _WholeLines(io.RawIOBase):
    """This stream has the lines that start in a range. `stream` must be at the byte before, if any."""

    def __init__(self, stream: io.BufferedReader, start: int, stop: int) -> None:
        self._stream, self._left, self._in_line = stream, stop - start, False
        if start:
            self._left -= len(stream.readline(self._left + 1)) - 1

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._left > 0:
            content = self._stream.read(min(self._left, len(buffer)))
        else:
            content = self._stream.readline(len(buffer)) if self._in_line else b""
        self._left -= len(content)
        self._in_line = content[-1:] not in (b"\n", b"")
        buffer[: len(content)] = content
        return len(content)


class Skipped(NamedTuple):
    """This counts skipped records. `number` and `reason` give the first one's line or row, and fault."""

    records: int
    number: int
    reason: str

    def describe(self, span: Span) -> str:
        first = f"{span.place_of(self.number)}: {self.reason}"
        return f"skipped {self.records:,} bad record{'s' * (self.records > 1)}; the first is {first}"


class Rows(NamedTuple):
    """This is a batch of a span's records. A text is null if its row has none, or was skipped as bad."""

    texts: pa.Array
    sources: Any = None
    """If the reading keeps columns, this is the rows' full content: a record batch for Parquet and
    Arrow, and otherwise a list of JSON lines or of cells by name, with None for a bad row."""


@dataclass
class Reading:
    """A reading is one pass over a span. It collects the skipped records and the kept columns' names."""

    span: Span
    config: ReadingConfig
    keeps_columns: bool = False
    follows_pipe: bool = False
    """This makes a batch end where a pipe's writer pauses, because the writer may be waiting for answers."""
    awaited_line: int | None = None
    """If the last block of lines ended at such a pause, this is the number of the line that comes next."""
    unread: Iterator[tuple[int, str]] | None = None
    """These are all the span's blocks of lines, if the first have been looked at to judge its form."""
    skipped: Skipped | None = None
    marked_records: int = 0
    columns: set[str] = field(default_factory=set)

    def first_bytes(self, size: int = _START_BYTES) -> bytes:
        """Return the whole file's start, decompressed. A pipe cannot be read twice, so it gives nothing."""
        if self.span.file.size is None:
            return b""
        with self.explain_damage(lambda: 1), replace(self.span, start=0, stop=None).bytes() as stream:
            return stream.read(size)

    def refuse(self, number: int, reason: str) -> NoReturn:
        """Raise an error for a fault of the whole file, which `skip_bad` cannot skip."""
        raise UserError(f"{self.span.place_of(number)}: {reason}")

    def reject(self, number: int, reason: str) -> None:
        """Skip one bad record if `skip_bad` allows it, and otherwise raise an error."""
        if not self.config.skip_bad:
            self.refuse(number, reason + SKIPPING_CURE)
        self.skip(number, reason.partition("; ")[0])

    def reject_as_long(self, number: int) -> None:
        can_wrap = self.span.format == "text" and not self.config.joins_lines
        cure = f"cut long lines into records with wrap={USUAL_WRAP}" if can_wrap else "break it up"
        self.reject(number, f"longer than the limit of {MAX_RECORD_CHARACTERS:,} characters; {cure}")

    def skip(self, number: int, reason: str) -> None:
        before = self.skipped or Skipped(0, number, reason)
        self.skipped = before._replace(records=before.records + 1)

    def warnings(self) -> list[str]:
        """Describe the skipped records, if there are any."""
        return [self.skipped.describe(self.span)] if self.skipped else []

    @contextmanager
    def explain_damage(self, number: Callable[[], int]) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError):
            raise
        except _DAMAGE as error:
            self.refuse(number(), f"cannot read on from here ({error}); is the file cut short, or misnamed?")


def whole_file(file: Entry, encoding: str = "utf-8") -> Reading:
    """Open a file of model parameters, whose first bytes tell its compression better than its name does."""
    config = ReadingConfig(format="text", encoding=encoding)
    span = Span.of(file, config)
    start = Reading(replace(span, compression=None), config).first_bytes()
    signed = (
        suffix for suffix, compression in COMPRESSIONS.items() if start.startswith(compression.signature)
    )
    return Reading(replace(span, compression=next(signed, span.compression)), config)
