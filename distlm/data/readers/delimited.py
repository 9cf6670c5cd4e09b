"""Read CSV and TSV files. Every cell is taken as text, exactly as it is written.

The first lines show the file's layout: its delimiter, its header if it has one, and the text's column.
"""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from distlm.data.readers import spans
from distlm.data.readers.fields import name_among, no_such_field, position
from distlm.data.readers.lines import blocks, is_text
from distlm.data.readers.spans import Reading, Row
from distlm.errors import UserError
from distlm.store.folder import Folder

_NO_QUOTING = "set quoting=false if quotes are ordinary text in this file"

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t"}
_FIRST_LINES = 20
_NUMBER_IT = "if the file has no header, give the column's number, as in text_field=2"
_NUMBER = re.compile(r"[-+]?\d[-+.,\deE]*")
_NAME = re.compile(r"([^\W\d]\w*( \w+)?)?")
_OPEN_CELL = re.compile(r"""(?:(?: ?"(?:[^"]|"")*+"|(?! ?")[^,;\t|]*)?[,;\t|])*+ ?"(?:[^"]|"")*+\Z""")
_USUAL_NAMES = ("text", "sentence", "content", "body", "transcript", "transcription", "reference")
_TOTAL = re.compile(r"(Grand )?Totals?|TOTALS?|Sum|SUM")

Dialect = dict[str, Any]

log = logging.getLogger(__name__)


class Table(NamedTuple):
    dialect: Dialect
    rows: list[list[str]]
    evenness: float
    """This share of the rows has as many cells as the first, which has several."""


def tables_in(
    lines: Sequence[str], delimiters: str = _DELIMITERS["csv"], quoting: bool = True, strict: bool = False
) -> list[Table]:
    """Divide some lines at each delimiter, the most even division first. All guessing of one is done here."""
    found = []
    for dialect in _dialects(delimiters, quoting):
        rows = []
        with suppress(csv.Error):
            rows = [row for row in csv.reader(lines, strict=strict, **dialect) if "".join(row).strip()]
        widths = [len(row) for row in rows] or [0]
        found.append(Table(dialect, rows, (widths[0] > 1) * widths.count(widths[0]) / len(widths)))
    return sorted(found, key=lambda table: -table.evenness if table.evenness > 0.5 else 0)


def rows(reading: Reading) -> Iterator[Row | None]:
    """Yield each row's text, and its cells by name if the reading keeps columns. None marks a pause."""
    csv.field_size_limit(spans.MAX_RECORD_CHARACTERS)
    lines: Iterator[str] = (
        line.rstrip(" ") + "\n" for _, block in blocks(reading) for line in block.split("\n")
    )
    if not (layout := _find_layout(reading, lines)):
        return
    dialect, names, column, header_line, lines = layout
    reader = csv.reader(lines, strict=True, **dialect)
    named = max(at for at, name in enumerate(names, 1) if name)
    number, keys = header_line, _distinct(names) if reading.keeps_columns else []
    reading.columns.update(keys[:named])

    def reject(reason: str) -> None:
        if (last := header_line + reader.line_num) > number:  # A stray quote may have swallowed good rows.
            reading.refuse(number, f"a row that runs to line {last} {reason}")
        reading.reject(number, reason)

    while True:
        number = header_line + reader.line_num + 1
        if number == reading.awaited_line:
            yield None
        try:
            row = next(reader) or [""]  # In a file with one column, a blank line is an empty cell.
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


class NoHeaderError(UserError):
    """No line at the top of the file names the text field."""

    @property
    def cause(self) -> str:
        """Return the message without its cure for a file that has no header."""
        return str(self).removesuffix(f"; {_NUMBER_IT}")


class _Layout(NamedTuple):
    dialect: Dialect
    names: list[str]
    """The columns of a file with no header are named by their numbers."""
    column: int
    lines_above: int
    lines: Iterator[str]
    """These are the lines of the rows, which follow the `lines_above`."""


def _find_layout(reading: Reading, lines: Iterator[str]) -> _Layout | None:
    """Return None if the file is blank. A line above the header is a title only if it has fewer cells."""
    field, delimiters = reading.config.text_field, _DELIMITERS[reading.span.format]
    dialects = _dialects(delimiters, reading.config.quoting)
    # Excel may name the delimiter in a line above the header.
    numbered = enumerate(lines, 1)
    top = ((at, line) for at, line in numbered if line.strip().strip(",;") and line[:4] != "sep=")
    above: list[tuple[int, str]] = []
    for number, line in itertools.islice(top, _FIRST_LINES):
        last = number  # A quoted name may hold line breaks.
        while reading.config.quoting and _OPEN_CELL.match(line) and last < number + _FIRST_LINES:
            last, line = next((at, line + rest) for at, rest in itertools.chain(numbered, [(2**62, "")]))
        for dialect in dialects:
            names = _cells(line, dialect)
            if (name := name_among(names, field)) is None or not _is_name(field, names):
                continue
            if names.count(name) > 1:
                reading.refuse(number, f"the header names {name!r} twice; rename one")
            if any(_filled(_cells(title, dialect)) >= _filled(names) for _, title in above):
                cure = f"if line {number} is the header, delete the lines above it"
                reading.refuse(above[0][0], f"{_not_in_header(field, above[0][1], dialects)}; {cure}")
            return _Layout(dialect, names, names.index(name), last, lines)
        if (column := position(field)) is not None:
            return _without_header(reading, column, number, itertools.chain(re.findall(".*\n", line), lines))
        above.append((number, line))
        if reading.awaited_line == number + 1:
            break
    if above:
        place, cause = reading.span.place_of(above[0][0]), _not_in_header(field, above[0][1], dialects)
        raise NoHeaderError(f"{place}: {cause}; {_NUMBER_IT}")
    return None


def warn_of_total(place: Folder, last_label: str, meaning: str) -> None:
    """Warn if a table's last row seems to be a spreadsheet's sum of the others."""
    if _TOTAL.fullmatch(last_label):
        log.warning(
            "%s ends with %r, which is read as %s; delete the row if it is a sum", place, last_label, meaning
        )


def _without_header(reading: Reading, column: int, number: int, lines: Iterator[str]) -> _Layout:
    """Take the first delimiter that divides most of the first rows alike."""
    first = list(itertools.islice(lines, _FIRST_LINES if reading.awaited_line is None else 1))
    dialect, found, _ = tables_in(first, _DELIMITERS[reading.span.format], reading.config.quoting)[0]
    cells, *below = found or [[""]]
    if column >= len(cells):
        cure = "count the columns from 1, and delete any title above the rows"
        reading.refuse(number, f"there is no column {column + 1} in this row of {len(cells)}; {cure}")
    if _is_header(cells, column, below):
        cure = f"set text_field={cells[column].strip()!r}, or put a header above it if it is text"
        reading.refuse(
            number, f"this seems to be a header, and a column's number means there is none; {cure}"
        )
    names = [str(at + 1) for at in range(len(cells))]
    return _Layout(dialect, names, column, number - 1, itertools.chain(first, lines))


def _is_header(cells: list[str], column: int, below: list[list[str]]) -> bool:
    """Say whether a row has only names: the text's is a usual one, or another heads a column of numbers."""
    if not all(_NAME.fullmatch(cell.strip()) for cell in cells) or not cells[column].strip():
        return False
    columns = itertools.zip_longest(*below, fillvalue="")
    has_numbers = any(all(_NUMBER.fullmatch(cell.strip()) for cell in others) for others in columns)
    return has_numbers or cells[column].strip().lower() in _USUAL_NAMES


def _is_name(field: str, cells: list[str]) -> bool:
    """Tell a header of numbers, such as pandas writes, from a first row that happens to hold the number."""
    if (at := position(field)) is None or at >= len(cells):
        return True
    has_neighbour = len(cells) == 1 or str(at) in cells or str(at + 2) in cells
    return has_neighbour and all(cell.isalnum() or cell.isidentifier() or not cell for cell in cells)


def _dialects(delimiters: str, quoting: bool) -> list[Dialect]:
    """A space may follow the delimiter, as in `1, "a, b"`."""
    common = {"quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE}
    return [common | {"delimiter": each, "skipinitialspace": each != "\t"} for each in delimiters]


def _cells(line: str, dialect: Dialect) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], **dialect))]
    except csv.Error:
        return []


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _not_in_header(field: str, line: str, dialects: list[Dialect]) -> str:
    names = max((_cells(line, dialect) for dialect in dialects), key=len)
    is_csv = len(names) == len(dialects) == 1 and re.search("[,;]", line)
    cure = "; if commas or semicolons separate the cells, set format=csv" if is_csv else ""
    return f"taking this line as the header, {no_such_field(field, names)}{cure}"
