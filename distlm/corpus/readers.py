"""Records from text files, plain or compressed."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from distlm.errors import UserError
from distlm.storage import Folder

MAX_RECORD_CHARACTERS = 32 * 2**20

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
_NOT_TEXT = {".json", ".jsonl", ".ndjson", ".parquet", ".csv", ".tsv", ".zip", ".tar", ".tgz"}

# A decoder fails a whole buffer at a time. Leaving a mark in the text finds the line.
_UNDECODABLE = "\udfff"
codecs.register_error("distlm.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


def check_readable(path: str, encoding: str) -> None:
    """Refuse what is known to fail before any work is done."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError as error:
        raise UserError(f"encoding={encoding} is not a text encoding; try utf-8, cp1252 or utf-16") from error
    source = Folder(path)
    if not source.exists():
        raise UserError(f"{source} does not exist; check the path")
    if source.is_folder():
        raise UserError(f"{source} is a folder; name the text files in it")
    if (suffix := _suffixes(path)[0]) in _NOT_TEXT:
        raise UserError(f"{source} is a {suffix} file; give its text as a plain file, one record a line")


def read_records(path: str, encoding: str) -> Iterator[str]:
    """Each line, blank ones included. LF, CRLF and CR end a line, and nothing else does."""
    source, number = Folder(path), 0
    decompress = _DECOMPRESSORS.get(_suffixes(path)[1], lambda stream: stream)
    with source.stream() as stream:
        try:
            text = io.TextIOWrapper(decompress(stream), encoding, errors="distlm.mark")
            while line := text.readline(MAX_RECORD_CHARACTERS + 1):
                number += 1
                record = line.removesuffix("\n")
                if fault := _fault(record, encoding):
                    raise UserError(f"{source}, line {number}: {fault}")
                yield record.removeprefix("\ufeff")
        except UnicodeError as error:
            raise UserError(f"{source}, line {number + 1}: {error}; check encoding={encoding}") from error
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise UserError(
                f"{source} cannot be read after line {number} ({error}); is it cut short, or misnamed?"
            ) from error


def _suffixes(path: str) -> tuple[str, str]:
    """The suffix of the content, and that of its compression or ''."""
    name = PurePosixPath((path.partition("?")[0] if "://" in path else path).lower())
    return (
        (PurePosixPath(name.stem).suffix, name.suffix) if name.suffix in _DECOMPRESSORS else (name.suffix, "")
    )


def _fault(record: str, encoding: str) -> str | None:
    if record.startswith(f"\x1f{_UNDECODABLE}"):
        return "the file is compressed with gzip; end its name in .gz"
    if _UNDECODABLE in record:
        return f"not valid {encoding}; name the file's encoding with encoding=, such as cp1252 or utf-16"
    if "\0" in record:
        return (
            "holds a NUL character, so the file is binary or UTF-16; for the latter, set encoding=utf-16-le"
        )
    if len(record) > MAX_RECORD_CHARACTERS:
        return f"longer than the limit of {MAX_RECORD_CHARACTERS:,} characters; break it into lines"
    return None
