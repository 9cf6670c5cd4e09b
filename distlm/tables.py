"""This module formats results as aligned text or as CSV, in ways that are safe to show and to open."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]


class Column(NamedTuple):
    key: str
    title: str
    number_format: str | None = None


def as_text(rows: Sequence[Row], columns: Sequence[Column]) -> str:
    """Align the rows under the titles, leaving out any column that is empty in every row."""
    table = []
    for key, title, number_format in columns:
        cells = ["" if row.get(key) is None else format(row[key], number_format or "") for row in rows]
        if any(cells):
            width, align = max(map(len, (title, *cells))), str.rjust if number_format else str.ljust
            table.append([align(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*table, strict=True))


def as_csv(rows: Sequence[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _escape_formula(value) for key, value in row.items()} for row in rows)
    return text.getvalue().encode()


def printable(text: str) -> str:
    """Escape control characters, so that a word from a corpus cannot send commands to the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _escape_formula(value: Any) -> Any:
    """Quote text that starts like a formula, because a spreadsheet would run it."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
