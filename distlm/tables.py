"""This module formats results as aligned text or as CSV, in ways that are safe to show and to open."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]

# A spreadsheet drops a cell's quotes before it looks for a formula. A lone sign or a number is not one.
_FORMULA = re.compile(r'(?![-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)"?([-+=@].|[\t\r])', re.DOTALL | re.ASCII)


class Column(NamedTuple):
    key: str
    title: str
    number_format: str | None = None


def as_text(rows: Sequence[Row], columns: Sequence[Column]) -> str:
    """Align the rows under the titles, leaving out any column that is empty in every row."""
    table = []
    for key, title, number_format in columns:
        cells = [
            "" if row.get(key) is None else printable(format(row[key], number_format or "")) for row in rows
        ]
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


def dotted(settings: dict[str, Any], prefix: str = "") -> Row:
    """Flatten nested settings, with keys as they are typed on the command line."""
    flat = {}
    for key, value in settings.items():
        flat.update(dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def printable(text: str) -> str:
    """Escape control characters, so that a word or a file's name cannot send commands to the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def as_cell(text: str) -> str:
    """Put a space before text that a spreadsheet would run. A program still finds the same words in it."""
    return f" {text}" if _FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    return cell[1:] if as_cell(cell[1:]) == cell else cell


def _escape_formula(value: Any) -> Any:
    """Mark a formula as text in a table that is for people, as programs have the same results in JSON."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
