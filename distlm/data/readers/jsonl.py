"""Read JSON Lines, one object a line, or a JSON array. Only the text field's type is checked."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from distlm.data.readers import spans
from distlm.data.readers.fields import (
    MISSING,
    MOST_SHOWN,
    are_tokens,
    no_such_field,
    not_text,
    paths_in,
    value_of,
)
from distlm.data.readers.lines import blocks, decoded, is_clean, is_text
from distlm.data.readers.spans import AS_LINES, Reading, Rows, Span

MAX_ARRAY_BYTES = 2**28


class _Number(str):
    """A number stays exactly as it is written."""


_DECODER = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=lambda name: None, strict=False
)
_ONE_A_LINE = "write one JSON object a line"
_CONVERT = "write one JSON object a line, as `jq -c '.[]'` does for an array"
_DOCUMENT = re.compile(r"\s*(\[\s*\{|[\[{][ \t]*\n)")
_ARRAY = re.compile(r"\s*\[(?!.*\]\s*\n\s*[\[{])")  # A list on one line, with rows after it, is a bad row.
_SPACE = re.compile(r"\s*")
_LONGEST_GAP, _SAMPLED_ROWS, _FEWEST_WORDS = 100, 1000, 3
_START_BYTES = 4096

Block = tuple[Iterable[tuple[int, str]], bool]
"""A block has rows as numbered lines of JSON, and says whether they are all known to be valid text."""


def values_in(line: str) -> Any:
    """Parse a row that the reader has passed. Python refuses to make an integer of thousands of digits."""
    return json.loads(line, strict=False, parse_int=lambda text: int(text) if len(text) < 600 else text)


def read(reading: Reading) -> Iterator[Rows]:
    """Yield the rows. One that lacks the field is skipped, as some writers leave out a field that is null.

    A row without a text is bad if it has words where the rows with one have nothing, or ends a long run
    of rows that lack the field. If no row of the first block has it, the file is refused. A block that a
    pipe's pause cut short may be too little to judge by, so there that waits for a bad record or the end.
    """
    field, usual_paths, others = reading.config.text_field, set[str](), dict[str, int]()
    gap = having = 0

    def require_field() -> None:
        if others and not having and not reading.span.start:
            cure = f"; {AS_LINES}" if Span.of(reading.span.file, reading.config).format == "text" else ""
            reading.refuse(min(others.values()), no_such_field(field, others) + cure)

    for lines, clean in (_array_blocks if _is_array(reading) else _line_blocks)(reading):
        records, sources, lacking = list[bytes | None](), list[str | None](), []
        for number, line in lines:
            if not line.strip():
                continue
            row = _row(reading, number, line) if clean or is_text(reading, number, line) else None
            value = None if row is None else row[field] if field in row else value_of(row, field)
            if row is not None and value is MISSING:
                reading.skip(number, f"has no field {field!r}")
                lacking.append((number, row, gap := gap + 1))
                if len(others) < MOST_SHOWN:
                    others |= {path: number for path in paths_in(row) if path not in others}
            elif row is not None:
                gap, having = 0, having + 1
                if value is None and usual_paths:
                    lacking.append((number, row, 0))
                elif value is not None and having <= _SAMPLED_ROWS:
                    usual_paths.update(_filled(row))
            records.append(_text(reading, number, value))
            if reading.keeps_columns:
                sources.append(None if row is None else line)
                reading.columns.update(row or ())
        if reading.awaited_line is None:
            require_field()
        for number, row, run in [] if reading.config.skip_bad else lacking:
            filled = _filled(row)
            words = [len(str(filled[path]).split()) for path in filled.keys() - usual_paths]
            if run >= _LONGEST_GAP or max(words, default=0) >= _FEWEST_WORDS:
                require_field()
                keys = ", ".join(repr(path[:40]) for path in filled) or "none"
                reading.reject(number, f"has no field {field!r}, but {keys}; give every text the same key")
        yield Rows(pa.array(records, pa.large_string()), sources)
    require_field()


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a row that are not null, by path."""
    return {path: value for path in paths_in(row) if (value := value_of(row, path)) is not None}


def _line_blocks(reading: Reading) -> Iterator[Block]:
    for first, block in blocks(reading):
        if first == 1 and not reading.span.start and _DOCUMENT.match(block):
            reading.refuse(
                1, f"this is one JSON document, and only an array in a .json file is read; {_CONVERT}"
            )
        yield enumerate(block.split("\n"), first), is_clean(block)


def _is_array(reading: Reading) -> bool:
    is_json = "json" in reading.span.file.place.name.lower().split(".")
    return is_json and bool(_ARRAY.match(decoded(reading, reading.first_bytes(_START_BYTES))))


def _array_blocks(reading: Reading) -> Iterator[Block]:
    """Yield an array's items as lines of JSON. The file's first span reads them all."""
    if reading.span.start:
        return
    lines, size = [], 0
    for number, item in _items(reading):
        row = f"{{{json.dumps(reading.config.text_field)}: {item}}}" if item.startswith('"') else item
        lines.append((number, " ".join(part.strip() for part in re.split("[\r\n]", row))))
        if len(item) > spans.MAX_RECORD_CHARACTERS:
            reading.reject_as_long(lines.pop()[0])
        if (size := size + len(item)) >= spans.BATCH_BYTES:
            yield lines, False
            lines, size = [], 0
    yield lines, False


def _items(reading: Reading) -> Iterator[tuple[int, str]]:
    """Yield the line number and the JSON text of each item of an array."""
    if len(content := reading.first_bytes(MAX_ARRAY_BYTES + 1)) > MAX_ARRAY_BYTES:
        reading.refuse(1, f"a JSON array is read only up to {MAX_ARRAY_BYTES // 2**20} MiB; {_CONVERT}")
    text = decoded(reading, content)
    del content

    def after_space(at: int) -> int:
        return space.end() if (space := _SPACE.match(text, at)) else at

    at, counted, number = after_space(text.index("[") + 1), 0, 1
    try:
        while not text.startswith("]", at):
            number, counted = number + text.count("\n", counted, at), at
            end = _DECODER.raw_decode(text, at)[1]
            yield number, text[at:end]
            if text.startswith(",", at := after_space(end)):
                at = after_space(at + 1)
            elif not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if after_space(at + 1) < len(text):
            raise json.JSONDecodeError("Extra data", text, after_space(at + 1))
    except (ValueError, RecursionError) as error:
        reason = f"not a valid JSON array ({getattr(error, 'msg', 'too deep')}); mend it, or {_ONE_A_LINE}"
        reading.refuse(getattr(error, "lineno", number), reason)


def _row(reading: Reading, number: int, line: str) -> dict[str, object] | None:
    try:
        row = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        reading.reject(number, f"not valid JSON ({getattr(error, 'msg', 'too deep')}); {_ONE_A_LINE}")
        return None
    if not isinstance(row, dict):
        reading.reject(number, f"not a JSON object; {_ONE_A_LINE}")
        return None
    return row


def _text(reading: Reading, number: int, value: object) -> bytes | None:
    if isinstance(value, list) and all(type(item) is str for item in value) and are_tokens(value):
        value = " ".join(value)
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:
            reading.reject(number, "holds half of a surrogate pair; mend the escape")
    elif value is not None and value is not MISSING:
        kind = {"dict": "an object", "list": "a list"}.get(type(value).__name__, "true or false")
        reading.reject(number, not_text(reading.config.text_field, f"is {kind}", value))
    return None
