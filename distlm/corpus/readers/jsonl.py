"""Read JSON Lines, one object a line. Only the text field's type is checked."""

import json
from collections.abc import Iterator

import pyarrow as pa

from distlm.corpus.readers.lines import blocks, is_clean, is_text
from distlm.corpus.readers.spans import Reading, Rows

# Numbers are kept as strings, so that they stay exactly as they are written.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)
_ONE_A_LINE = "write one JSON object a line"


def read(reading: Reading) -> Iterator[Rows]:
    """Yield the rows. A missing field is an error only if no row of the first block has it.

    The other rows are skipped, because some writers leave out a field that is null. A block that a
    pipe's pause cut short is too little to judge by, so there the error waits for a full block or the end.
    """
    field, has_field = reading.config.text_field, reading.span.start > 0
    others = dict[str, int]()

    def require_field() -> None:
        if others and not has_field:
            reading.refuse(min(others.values()), reading.no_such_field(list(others)))

    for first, block in blocks(reading):
        records, sources = list[bytes | None](), list[str | None]()
        clean = is_clean(block)
        for number, line in enumerate(block.split("\n"), first):
            if not line.strip():
                continue
            row = _row(reading, number, line) if clean or is_text(reading, number, line) else None
            if row is not None and field not in row:
                reading.skip(number, f"has no field {field!r}")
                others = {**dict.fromkeys(row, number), **others} if len(others) < 50 else others
            has_field = has_field or field in (row or ())
            records.append(_text(reading, number, row.get(field)) if row else None)
            if reading.keeps_columns:
                sources.append(None if row is None else line)
                reading.columns.update(row or ())
        if reading.awaited_line is None:
            require_field()
        yield Rows(pa.array(records, pa.large_string()), sources)
    require_field()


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
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:
            reading.reject(number, "holds half of a surrogate pair; mend the escape")
    elif value is not None:
        kind = {"dict": "an object", "list": "a list"}.get(type(value).__name__, "true or false")
        reading.reject(number, f"{reading.config.text_field!r} is {kind}, not text; check text_field")
    return None
