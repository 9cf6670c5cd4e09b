"""Decode a span's bytes into lines, and cut long ones to a width.

LF or CRLF ends a line, as `wc -l` and KenLM count. A lone CR does so only in a file without LF.
From a pipe, this reads the lines that have been delivered, without waiting for those that have not.
"""

import codecs
import io
import re
import select
import time
from collections.abc import Iterator
from typing import Any

from distlm.data.readers import spans
from distlm.data.readers.spans import Reading

_FAST_CHARACTERS_A_SECOND = 10**7
_READ_BYTES = 2**16
_START_CHARACTERS = 4096
_RETURNS = re.compile(r"\r{1,2}(?=\n|\Z)")  # Python's `csv` writes two on Windows.
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}

# A decoder fails for a whole buffer, so bad bytes become a marker that shows which line they are on.
_UNDECODABLE = "\udfff"
codecs.register_error("distlm.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class PipeText:
    """This stands in for `io.TextIOWrapper`, whose `read` would wait until it had the whole size."""

    def __init__(self, stream: Any, encoding: str, errors: str, newline: str | None) -> None:
        self._stream, self._text, self._has_ended = stream, "", False
        self._decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder(encoding)(errors), not newline
        )
        self.has_paused = False
        """This says whether the last `read` returned early because the writer had paused."""

    def read(self, size: int) -> str:
        """Return `size` characters, or only the whole lines that have come if the writer pauses first.

        The patience grows with the text that has come. A lone line therefore waits for microseconds, while a
        fast writer has time to refill the pipe, which holds much less than a batch.
        """
        self._wait_for_line(size)
        started, self.has_paused = time.monotonic(), False
        while len(self._text) < size and not self._has_ended:
            patience = started + len(self._text) / _FAST_CHARACTERS_A_SECOND - time.monotonic()
            if not select.select([self._stream], [], [], max(patience, 0))[0]:
                self.has_paused = True
                return self._take(self._text.rfind("\n") + 1)
            self._receive()
        if self._has_ended:
            return self._take(size)
        return self._take(self._text.rfind("\n", 0, size) + 1 or size)

    def readline(self, size: int) -> str:
        self._wait_for_line(size)
        return self._take(self._text.find("\n", 0, size) + 1 or size)

    def _wait_for_line(self, size: int) -> None:
        searched = 0
        while self._text.find("\n", searched) < 0 and len(self._text) < size and not self._has_ended:
            searched = len(self._text)
            self._receive()

    def _receive(self) -> None:
        content = self._stream.read1(_READ_BYTES + io.DEFAULT_BUFFER_SIZE)  # `select` cannot see a buffer.
        self._has_ended = not content
        self._text += self._decoder.decode(content, self._has_ended)

    def _take(self, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        return taken


def blocks(reading: Reading, width: int | None = None) -> Iterator[tuple[int, str]]:
    """Yield (first line's number, lines joined by LF). The caller must check them with `is_text`.

    If lines are to be wrapped to a `width`, then a long one comes in parts, and may have any length.
    """
    unread, reading.unread = reading.unread, None
    return unread or _blocks(reading, width)


def _blocks(reading: Reading, width: int | None) -> Iterator[tuple[int, str]]:
    number, encoding, limit = 1, reading.config.encoding, spans.MAX_RECORD_CHARACTERS
    unfinished = ""
    with reading.explain_damage(lambda: number), reading.span.bytes() as stream:
        is_followed = reading.follows_pipe and reading.span.file.size is None and not reading.span.compression
        try:
            start = decoded(reading, stream.peek(_READ_BYTES)[:_READ_BYTES])
            is_table = reading.span.format in ("csv", "tsv")  # A spreadsheet may have LF only within cells.
            newline = None if is_table or ("\r" in start and "\n" not in start) else "\n"
            text = (PipeText if is_followed else io.TextIOWrapper)(stream, encoding, "distlm.mark", newline)
            while block := unfinished + text.read(min(spans.BATCH_BYTES, limit)):
                if number == 1 and not reading.span.start and not unfinished:
                    _check_start(reading, block[:_START_CHARACTERS])
                unfinished = ""
                if width and not block.endswith("\n"):
                    block += (rest := text.readline(width + 1))
                    if len(rest) > width and not rest.endswith("\n"):
                        block, unfinished = _split_off_unfinished(block, width)
                elif not block.endswith("\n"):
                    whole = block.rfind("\n") + 1
                    block += text.readline(limit + 2 - (len(block) - whole))
                    if len(block.rstrip("\r\n")) - whole > limit:
                        reading.reject_as_long(number + block.count("\n", 0, whole))
                        rest, block = block, block[:whole] + "\n"
                        while rest and not rest.endswith("\n"):
                            rest = text.readline(spans.BATCH_BYTES)
                following = number + block.count("\n")
                reading.awaited_line = following if isinstance(text, PipeText) and text.has_paused else None
                block = block.removesuffix("\n")
                block = _RETURNS.sub("", block) if "\r" in block else block
                # Files that were joined together have a byte-order mark where each began.
                yield number, block.removeprefix("\ufeff").replace("\n\ufeff", "\n")
                number = following
        except UnicodeError as error:
            reading.refuse(number, f"{error}; check encoding={encoding}, or name its byte order: utf-16-le")


def decoded(reading: Reading, content: bytes) -> str:
    return content.decode(reading.config.encoding, "distlm.mark").removeprefix("\ufeff")


def is_clean(text: str) -> bool:
    return _UNDECODABLE not in text and "\0" not in text


def is_text(reading: Reading, number: int, record: str) -> bool:
    """Say whether a record is valid text, and reject it if it is not."""
    if "\0" in record:
        reading.reject(number, "holds a NUL character, as binary data and UTF-16 do; mend the file")
    elif _UNDECODABLE in record:
        cure = "name the file's encoding with encoding=, such as cp1252 or utf-16"
        reading.reject(number, f"not valid {reading.config.encoding}; {cure}")
    return is_clean(record)


def _check_start(reading: Reading, start: str) -> None:
    """Refuse a binary or wrongly decoded file outright, because skipping bad lines would not help."""
    for mark, name in _MARKS.items():
        misread = decoded(reading, mark)
        if misread and _UNDECODABLE not in misread and start.startswith(misread):
            reading.refuse(1, f"the byte-order mark says that this file is {name}; set encoding={name}")
    is_noise = "\0" in start and start.count("\0") + start.count(_UNDECODABLE) > max(len(start) // 10, 4)
    if is_noise or "\0" in start.partition("\n")[0] or start.startswith(_UNDECODABLE * 2):
        reading.refuse(
            1,
            f"this is not {reading.config.encoding} text; the file is binary, or UTF-16 "
            "(set encoding=utf-16), or its name lacks a suffix such as .parquet, or .gz for gzip",
        )


def _pieces(width: int) -> re.Pattern[str]:
    return re.compile(rf"(?![ \t])(?:.{{1,{width}}}(?<![ \t])(?![^ \t])|.{{{width}}})")


def wrapped(line: str, width: int) -> list[str]:
    return [line] if len(line) <= width else _pieces(width).findall(line)


def _split_off_unfinished(block: str, width: int) -> tuple[str, str]:
    """Split a block that stops within a line, before any record that the line's rest may change."""
    starts = (found.start() for found in _pieces(width).finditer(block, block.rfind("\n") + 1))
    cut = next((start for start in starts if start + width >= len(block)), len(block))
    return block[:cut].rstrip(" \t"), block[cut:]
