"""Rows as aligned text, and as CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]


class Column(NamedTuple):
    key: str
    title: str
    number_format: str | None = None


def as_text(rows: Sequence[Row], columns: Sequence[Column]) -> str:
    """Columns with nothing in them are left out."""
    table = []
    for key, title, number_format in columns:
        cells = ["" if row.get(key) is None else format(row[key], number_format or "") for row in rows]
        if any(cells):
            width = max(map(len, (title, *cells)))
            table.append(
                [(str.rjust if number_format else str.ljust)(cell, width) for cell in (title, *cells)]
            )
    return "\n".join("  ".join(line).rstrip() for line in zip(*table, strict=True))


def as_csv(rows: Sequence[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )
