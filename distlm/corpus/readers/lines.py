"""A span's bytes as lines of text. LF, CRLF and CR end a line, and nothing else does."""

import codecs
import io
from collections.abc import Iterator

from distlm.corpus.readers import spans
from distlm.corpus.readers.spans import Reading

_START_CHARACTERS = 4096
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}

# A decoder fails a whole buffer at a time. Leaving a mark in the text finds the line.
_UNDECODABLE = "\udfff"
codecs.register_error("distlm.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


def blocks(reading: Reading) -> Iterator[tuple[int, str]]:
    """Runs of lines, joined by LF, each after its first line's number. `is_text` has yet to check them."""
    number, encoding, limit = 1, reading.config.encoding, spans.MAX_RECORD_CHARACTERS
    with reading.damage_explained(lambda: number), reading.span.bytes() as stream:
        text = io.TextIOWrapper(stream, encoding, errors="distlm.mark")
        try:
            while block := text.read(min(spans.BATCH_BYTES, limit)):
                if number == 1 and not reading.span.start:
                    _check_start(reading, block[:_START_CHARACTERS])
                if not block.endswith("\n"):
                    whole = block.rfind("\n") + 1
                    block += text.readline(limit + 1 - (len(block) - whole))
                    if len(block) - whole > limit and not block.endswith("\n"):
                        reading.reject_as_long(number + block.count("\n"))
                        block = block[:whole] + "\n"
                        while (rest := text.readline(spans.BATCH_BYTES)) and not rest.endswith("\n"):
                            pass
                # Files that were joined together have a byte-order mark where each began.
                yield number, block.removesuffix("\n").removeprefix("\ufeff").replace("\n\ufeff", "\n")
                number += block.count("\n")
        except UnicodeError as error:
            reading.refuse(number, f"{error}; check encoding={encoding}, or name its byte order: utf-16-le")


def is_clean(text: str) -> bool:
    return _UNDECODABLE not in text and "\0" not in text


def is_text(reading: Reading, number: int, record: str) -> bool:
    """Rejects a record that is not."""
    if "\0" in record:
        reading.reject(number, "holds a NUL character, as binary data and UTF-16 do; mend the file")
    elif _UNDECODABLE in record:
        cure = "name the file's encoding with encoding=, such as cp1252 or utf-16"
        reading.reject(number, f"not valid {reading.config.encoding}; {cure}")
    return is_clean(record)


def checked_lines(reading: Reading, first: int, block: str) -> list[str]:
    """With blanks for those that are not text."""
    lines = block.split("\n")
    if is_clean(block):
        return lines
    return [line if is_text(reading, number, line) else "" for number, line in enumerate(lines, first)]


def _check_start(reading: Reading, start: str) -> None:
    """Skipping its bad lines would not make text of such a file."""
    for mark, name in _MARKS.items():
        misread = mark.decode(reading.config.encoding, "distlm.mark").removeprefix("\ufeff")
        if misread and _UNDECODABLE not in misread and start.startswith(misread):
            reading.refuse(1, f"the byte-order mark says that this file is {name}; set encoding={name}")
    is_noise = "\0" in start and start.count("\0") + start.count(_UNDECODABLE) > max(len(start) // 10, 4)
    if is_noise or "\0" in start.partition("\n")[0] or start.startswith(_UNDECODABLE * 2):
        reading.refuse(
            1,
            f"this is not {reading.config.encoding} text; the file is binary, or UTF-16 "
            "(set encoding=utf-16), or its name lacks a suffix such as .parquet, or .gz for gzip",
        )
