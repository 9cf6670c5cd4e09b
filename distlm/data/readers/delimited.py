"""Read CSV and TSV files. Every cell is taken as text, exactly as it is written."""

import csv
from collections.abc import Iterator

import pyarrow as pa

from distlm.data.readers import spans
from distlm.data.readers.headers import find_layout
from distlm.data.readers.lines import blocks, is_text
from distlm.data.readers.spans import Reading, Rows

_NO_QUOTING = "set quoting=false if quotes are ordinary text in this file"


def read(reading: Reading) -> Iterator[Rows]:
    records, sources, size = [], [], 0
    for row in _rows(reading):
        if row:
            record, cells = row
            records.append(record)
            sources.append(cells)
            size += sum(map(len, cells.values())) + len(cells) if cells else len(record or "") + 1
        if not row or size >= spans.BATCH_BYTES:
            yield Rows(pa.array(records, pa.large_string()), sources)
            records, sources, size = [], [], 0
    yield Rows(pa.array(records, pa.large_string()), sources)


def _rows(reading: Reading) -> Iterator[tuple[str | None, dict[str, str] | None] | None]:
    """Yield each row's text, and its cells by name if the reading keeps columns. None marks a pause."""
    csv.field_size_limit(spans.MAX_RECORD_CHARACTERS)
    lines: Iterator[str] = (
        line.rstrip(" ") + "\n" for _, block in blocks(reading) for line in block.split("\n")
    )
    if not (layout := find_layout(reading, lines)):
        return
    dialect, names, column, header_line, lines = layout
    rows = csv.reader(lines, strict=True, **dialect)
    named = max(at for at, name in enumerate(names, 1) if name)
    number, keys = header_line, _distinct(names) if reading.keeps_columns else []
    reading.columns.update(keys[:named])

    def reject(reason: str) -> None:
        if (last := header_line + rows.line_num) > number:  # A stray quote may have swallowed good rows.
            reading.refuse(number, f"a row that runs to line {last} {reason}")
        reading.reject(number, reason)

    while True:
        number = header_line + rows.line_num + 1
        if number == reading.awaited_line:
            yield None
        try:
            row = next(rows) or [""]  # In a file with one column, a blank line is an empty cell.
        except StopIteration:
            return
        except csv.Error as error:
            reject(f"has a misplaced quote, or too long a cell ({error}); {_NO_QUOTING}")
            yield None, None
            continue
        if reading.span.format == "tsv" and _could_be_rows(row, len(names)):
            reject(f"is also several rows; {_NO_QUOTING}, or format=csv if they are not")
        elif len(row) >= named and not "".join(row[len(names) :]).strip():
            if is_text(reading, number, "".join(row) if keys else row[column]):
                cells = {
                    key: cell for key, cell in zip(keys, row, strict=False) if cell or key in reading.columns
                }
                yield row[column], cells or None
                continue
        elif "".join(row).strip():
            cure = f"quote the cells that hold {dialect['delimiter']!r} or a line break"
            reject(f"has {len(row)} cell{'s' * (len(row) != 1)}, but the first row has {len(names)}; {cure}")
        else:
            continue  # A blank line is not a row.
        yield None, None


def _distinct(names: list[str]) -> list[str]:
    """Make the column names distinct, by adding its number to each one that repeats."""
    return [f"{name}_{at + 1}" if name in names[:at] else name for at, name in enumerate(names)]


def _could_be_rows(row: list[str], columns: int) -> bool:
    """Say whether a row could be several: in unquoted TSV, two quotes look like one long cell."""
    lines = "\t".join(row).split("\n")
    return min(len(lines), columns) > 1 and all(line.count("\t") == columns - 1 for line in lines)
