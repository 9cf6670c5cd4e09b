"""Read and write n-best lists, and read their references."""

import csv
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, TextIO

from distlm.config.schema import ReadingConfig
from distlm.corpus.readers import describe_skipped, read_rows
from distlm.corpus.readers.spans import Reading, Span
from distlm.errors import UserError
from distlm.store.folder import Entry
from distlm.tables import as_cell, from_cell

_BAR = "|||"
_MOSES_LINE = "ID ||| TEXT ||| FEATURES ||| SCORE"
_ADDED = ("distlm", "distlm_total")

log = logging.getLogger(__name__)


class Hypothesis(NamedTuple):
    id: str
    text: str
    score: float
    cells: list[str]
    """These are the row's cells as the file has them."""


@dataclass
class Lists:
    """This holds n-best lists in the file's order. `header` is a table's, and None in Moses format."""

    by_id: dict[str, list[Hypothesis]]
    header: list[str] | None
    config: ReadingConfig

    @property
    def hypotheses(self) -> list[Hypothesis]:
        return list(itertools.chain.from_iterable(self.by_id.values()))

    def write(self, ranked: Iterator[tuple[Hypothesis, float, float]], out: TextIO) -> None:
        """Write each hypothesis in the input's format, with its log10 probability and its new total."""
        if self.header is None:
            for each, log10_prob, total in ranked:
                name, text, features, _, *rest = each.cells
                features = f"{features} distlm= {log10_prob:.6f}".lstrip()
                out.write(f" {_BAR} ".join([name, text, features, f"{total:.6f}", *rest]) + "\n")
            return
        literal = {} if self.config.quoting else {"quoting": csv.QUOTE_NONE, "quotechar": None}
        table = csv.writer(out, "excel-tab", lineterminator="\n", **literal)  # type: ignore[arg-type]
        table.writerow([*map(as_cell, self.header), *_ADDED])
        for each, log10_prob, total in ranked:
            table.writerow([*map(as_cell, each.cells), f"{log10_prob:.6f}", f"{total:.6f}"])


def read_lists(file: Entry, config: ReadingConfig) -> Lists:
    span = Span.of(file, config)
    if span.format not in ("text", "tsv", "csv"):
        raise UserError(f"{file.place} is {span.format}; give n-best lists in Moses format, or as TSV")
    lists, reading = Lists({}, None, config), Reading(span, config, keeps_columns=True)
    for hypothesis in _moses(reading) if span.format == "text" else _table(reading, lists):
        lists.by_id.setdefault(hypothesis.id, []).append(hypothesis)
    if reading.skipped:
        log.warning("%s; a list that had no other is left out", describe_skipped(span, reading.skipped))
    if not lists.by_id:
        raise UserError(f"there is no hypothesis in {file.place}")
    return lists


def _lines(reading: Reading) -> Iterator[str]:
    for rows in read_rows(reading):
        yield from rows.texts.to_pylist()


def _moses(reading: Reading) -> Iterator[Hypothesis]:
    span = reading.span
    for number, line in enumerate(_lines(reading), 1):
        if not line.strip():
            continue
        cells = [cell.strip() for cell in line.split(_BAR)]
        if len(cells) < 4:
            raise UserError(
                f"{span.place_of(number)} is not `{_MOSES_LINE}`; mend it, or set format=tsv for a table"
            )
        yield Hypothesis(cells[0], cells[1], _number(cells[3], f"{span.file.place}, line {number}"), cells)


def _table(reading: Reading, lists: Lists) -> Iterator[Hypothesis]:
    span = reading.span
    rows = (cells for batch in read_rows(reading) for cells in batch.sources if cells is not None)
    for number, cells in enumerate(rows, 1):
        if not "".join(cells.values()).strip():
            continue
        if "id" not in cells or "score" not in cells:
            raise UserError(
                f"the header of {span.file.place} must name id, {lists.config.text_field} and score"
            )
        own = reading.columns.difference(_ADDED)  # An earlier rescoring's columns are dropped.
        kept = {name: cell for name, cell in cells.items() if name in own}
        lists.header, score = list(kept), _number(cells["score"], f"{span.file.place}, row {number}")
        text = cells[lists.config.text_field]
        if reading.columns.issuperset(_ADDED):  # A subword tokenizer would count a space from `write`.
            text = from_cell(text)
        yield Hypothesis(cells["id"].strip(), text, score, list(kept.values()))


def _number(text: str, where: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise UserError(f"{where}: the score {text[:40]!r} is not a finite number such as -12.5; mend it")


def read_references(file: Entry, ids: Sequence[str], config: ReadingConfig) -> list[str]:
    """Return each id's reference. Either lines start with an id, or line k belongs to the k-th list."""
    config = replace(config, format="text", skip_bad=False)
    lines = list(_lines(Reading(Span.of(file, config), config)))
    filled = [line for line in lines if line.strip()]
    has_tabs = any("\t" in line.strip() for line in filled)
    if has_tabs or set(ids) <= {line.split()[0] for line in filled}:
        parts = (line.partition("\t") if has_tabs else line.strip().partition(" ") for line in filled)
        by_id = {name.strip(): text for name, _, text in parts}
        if len(by_id) < len(filled):
            raise UserError(f"{file.place} has an id twice; give one reference for each")
        if missing := [name for name in ids if name not in by_id]:
            raise UserError(
                f"{file.place} has no reference for the id {missing[0]!r}; add ID, a tab and the text"
            )
        return [by_id[name] for name in ids]
    if len(filled) == len(ids):
        lines = filled
    if len(lines) < len(ids) or "".join(lines[len(ids) :]).strip():
        raise UserError(
            f"{file.place} has {len(filled):,} references for {len(ids):,} lists; "
            "give a line for each, or start each line with its id and a tab"
        )
    is_numbered = set(ids) == set(map(str, range(len(ids))))
    return [lines[int(name) if is_numbered else at] for at, name in enumerate(ids)]
