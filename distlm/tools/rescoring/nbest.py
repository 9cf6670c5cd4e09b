"""Read n-best lists in Moses format or from a table, and write them again with their new scores."""

import csv
import itertools
import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
from tokenizers.decoders import ByteLevel

from distlm.config.schema import RescoreConfig
from distlm.data.readers import TABLES, cells_in, read_rows
from distlm.data.readers.delimited import NoHeaderError, warn_of_total
from distlm.data.readers.fields import MISSING, as_text, column_of, no_such_field, paths_in, value_of
from distlm.data.readers.spans import Reading, Rows, Span
from distlm.data.tokens import without_marks
from distlm.data.words import UNSPACED
from distlm.errors import UserError
from distlm.store.folder import Entry
from distlm.tables import as_cell, from_cell

_BAR = "|||"
_MOSES_LINE = "ID ||| TEXT ||| FEATURES ||| SCORE"
_ADDED = ("distlm", "distlm_total")
_WORD = re.compile(r"[^ \t\r\n]+")
_ALONE = f"{UNSPACED}\u3001-\u303f"  # The last are those scripts' punctuation.
_UNIT = re.compile(rf"[{_ALONE}]|[^ \t\r\n{_ALONE}]+")
_JOINT = re.compile(r"(?<=\S)@@(?: |$)| ##(?=\w)| ?￭ ?")  # subword-nmt, WordPiece and OpenNMT
_BOUNDARY = re.compile("▁|</w>|<space>")
_FEWEST_SPACED, _MOST_SPELT = 0.4, 0.9
_PHRASE_MARK = re.compile(r"(?:^| )\|\d+-\d+(?:,[^|]*)?\|(?= |$)")
_ALIGNMENT = re.compile(r"[-+.,\de ]*")
_NO_IDS = "if the rows have no ids, set list_size to the number of hypotheses in each list"
_TWO_MODELS = "`distlm mix` joins two models"
_NO_HEADER = (
    "if the file has no header, number its columns, as in id_field=1 text_field=2 score_field=3, "
    "or for NeMo's beams text_field=1 score_field=2 list_size=BEAM_WIDTH"
)

log = logging.getLogger(__name__)


class Hypothesis(NamedTuple):
    id: str
    text: str
    score: float
    cells: Any
    """This is the row as the file has it: a list of cells in Moses format, and otherwise cells by name."""
    words: str = ""
    """This is the text with any subwords joined."""


@dataclass
class Lists:
    """This holds n-best lists in the file's order. `format` is the file's, and `text` for Moses format."""

    by_id: dict[str, list[Hypothesis]]
    format: str
    config: RescoreConfig
    has_lost_choices: bool = False
    """Whether an earlier rescoring has made it impossible to tell which hypothesis was first in some list."""

    @property
    def hypotheses(self) -> list[Hypothesis]:
        return list(itertools.chain.from_iterable(self.by_id.values()))

    def write(self, ranked: Iterable[tuple[Hypothesis, float, float]], out: TextIO) -> None:
        """Write each hypothesis's row again, with its log10 probability and its new total."""
        if self.format == "text":
            for each, log10_prob, total in ranked:
                cells, at = list(each.cells), _score_cell(each.cells)
                cells[at - 1 : at + 1] = f"{cells[at - 1]} distlm= {log10_prob:.6f}".lstrip(), f"{total:.6f}"
                out.write(f" {_BAR} ".join(cells) + "\n")
        elif self.format in ("csv", "tsv"):
            self._write_tsv(ranked, out)
        else:
            for each, *numbers in ranked:
                added = {name: round(number, 6) for name, number in zip(_ADDED, numbers, strict=True)}
                line = json.dumps(each.cells | added, ensure_ascii=False, default=as_text)
                out.write(line.encode(errors="backslashreplace").decode() + "\n")

    def _write_tsv(self, ranked: Iterable[tuple[Hypothesis, float, float]], out: TextIO) -> None:
        literal = {} if self.config.quoting else {"quoting": csv.QUOTE_NONE, "quotechar": None}
        table = csv.writer(out, "excel-tab", lineterminator="\n", **literal)  # type: ignore[arg-type]

        def written(cells: Iterable[str]) -> list[str]:
            return [as_cell(cell.replace("\t", " ") if literal else cell) for cell in cells]

        table.writerow([*written(self.hypotheses[0].cells), *_ADDED])
        for each, log10_prob, total in ranked:
            table.writerow([*written(each.cells.values()), f"{log10_prob:.6f}", f"{total:.6f}"])


def words_of(text: str) -> list[str]:
    """Split at spaces, tabs and line breaks. Other white space, such as U+00A0, can be a model's token."""
    return text.split() if text.isprintable() else _WORD.findall(text)


def units_of(text: str) -> list[str]:
    """Return what an error rate counts: words, but single characters in the scripts that have no spaces."""
    return words_of(text) if text.isascii() else _UNIT.findall(text)


def in_words(texts: Sequence[str]) -> list[str]:
    """Join subwords, which tools mark where they join or else where a word begins or ends."""
    pieces = [piece for text in texts for piece in text.split()] or [""]
    if fmean(piece.startswith("Ġ") for piece in pieces) >= _FEWEST_SPACED:  # It is also a letter in Maltese.
        return [ByteLevel().decode(text.split()).strip() for text in texts]
    is_spelt = "|" in pieces and fmean(len(piece) == 1 for piece in pieces) > _MOST_SPELT
    if is_spelt or any(map(_BOUNDARY.search, texts)):
        texts = [text.replace("|", "▁") if is_spelt else text for text in texts]
        return [" ".join(_BOUNDARY.sub(" ", text.replace(" ", "")).split()) for text in texts]
    return [_JOINT.sub("", text) for text in texts]


def caseless(text: str) -> str:
    """Return the form in which words are compared, whatever their case and their Unicode normal form."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


def unmarked(texts: Iterable[str]) -> list[str]:
    """Drop the `<s>` and `</s>` that a decoder or a transcript has around each text."""
    return list(without_marks(pa.array(texts, pa.large_string())).to_pylist())


def read_lists(file: Entry, config: RescoreConfig) -> Lists:
    reading = Reading(Span.of(file, config), replace(config, record="line"), keeps_columns=True)
    if reading.span.format not in ("text", *TABLES):
        raise UserError(
            f"{file.place} is {reading.span.format}; give n-best lists in Moses format, or a table"
        )
    try:
        batches = list(read_rows(reading))  # Only now is it known if a file with no suffix is JSON Lines.
    except NoHeaderError as error:
        raise UserError(f"{error.cause}; {_NO_HEADER}") from error
    lists = Lists({}, reading.span.format, config)
    found = list((_moses if lists.format == "text" else _table)(reading, batches))
    if size := config.list_size:
        if reading.skipped:
            raise UserError(f"list_size needs every row; {reading.skipped.describe(reading.span)}")
        if len(found) % size:
            raise UserError(
                f"{file.place} has {len(found):,} rows, which list_size={size} does not divide; check it"
            )
        found = [each._replace(id=str(at // size)) for at, each in enumerate(found)]
    texts = unmarked(each.text for each in found)
    for each, text, words in zip(found, texts, in_words(texts), strict=True):
        lists.by_id.setdefault(each.id, []).append(each._replace(text=text, words=words))
    if reading.skipped:
        log.warning("%s; a list that had no other is left out", reading.skipped.describe(reading.span))
    if not lists.by_id:
        raise UserError(f"there is no hypothesis in {file.place}")
    warn_of_total(file.place, found[-1].id, "a list's id")
    if lists.format != "text" and reading.columns.issuperset(_ADDED):  # Undo an earlier rescoring.
        for hypotheses in lists.by_id.values():
            hypotheses.sort(key=lambda each: -each.score)
            best = {each.text for each in hypotheses if each.score == hypotheses[0].score}
            lists.has_lost_choices |= len(best) > 1
    _check_order(lists, file)
    return lists


def _check_order(lists: Lists, file: Entry) -> None:
    """A list starts with the decoder's choice, so its first score shows if high or low ones are better."""
    scores = [[each.score for each in hypotheses] for hypotheses in lists.by_id.values()]
    not_highest = sum(each[0] < max(each) for each in scores)
    not_lowest = sum(each[0] > min(each) for each in scores)
    if not_highest > 2 * not_lowest:
        raise UserError(
            f"the scores in {file.place} rise down the lists as costs do, but a higher score must be better; "
            "multiply costs by -1, or else put each list's best hypothesis first"
        )
    if not_highest:
        log.warning(
            f"in {not_highest:,} of {len(scores):,} lists the first hypothesis does not have the highest "
            "score, so the scores alone change the choice; give the decoder's total scores, best first"
        )


def _moses(reading: Reading, batches: list[Rows]) -> Iterator[Hypothesis]:
    for number, line in enumerate((line for rows in batches for line in rows.texts.to_pylist()), 1):
        if not line or line.isspace():
            continue
        cells = [cell.strip(" \t") for cell in line.split(_BAR)]
        if len(cells) == 3:  # The features may be left out.
            cells.insert(2, "")
        if len(cells) < 4:
            cure = "mend it, or name a table's format, as in format=tsv or format=jsonl"
            raise UserError(f"{reading.span.place_of(number)} is not `{_MOSES_LINE}`; {cure}")
        at = _score_cell(cells)
        if "distlm=" in cells[at - 1].split():
            raise UserError(
                f"{reading.span.place_of(number)} has been rescored, so its score already includes a model; "
                f"give the original lists ({_TWO_MODELS})"
            )
        score = _score(cells[at], reading, f"line {number}")
        # Moses can follow each phrase, and so the last one, with the positions of its source words.
        text = _PHRASE_MARK.sub("", cells[1]) if cells[1].endswith("|") else cells[1]
        yield Hypothesis(cells[0].strip(), text, score, cells)


def _score_cell(cells: list[str]) -> int:
    """Return the score's index. Marian puts alignments and the words' scores before the features."""
    at = 3
    while at + 1 < len(cells) and "=" in cells[at]:
        if "=" not in cells[at - 1] and not _ALIGNMENT.fullmatch(cells[at - 1]):
            break  # This is the rest of a text that holds the separator.
        at += 1
    return at


def _table(reading: Reading, batches: list[Rows]) -> Iterator[Hypothesis]:
    config, place = reading.config, reading.span.file.place
    assert isinstance(config, RescoreConfig)
    is_delimited = reading.span.format in ("csv", "tsv")
    own = reading.columns.difference(_ADDED)  # An earlier rescoring's columns are dropped.
    is_own_output = is_delimited and reading.columns.issuperset(_ADDED)
    if column_of(reading.columns, config.score_field) in _ADDED:
        raise UserError(
            f"score_field={config.score_field} already includes a model; "
            f"name the decoder's own score ({_TWO_MODELS})"
        )

    def cell(row: dict[str, Any], setting: str, cure: str = "") -> str:
        if (value := value_of(row, field := getattr(config, setting))) is MISSING:
            raise UserError(f"{place}, row {number}: {no_such_field(field, paths_in(row), setting)}{cure}")
        return as_text(value)

    for number, (text, row) in enumerate((each for rows in batches for each in cells_in(rows)), 1):
        if is_delimited and not "".join(row.values()).strip():
            continue
        if text is None and value_of(row, config.text_field) is not None:
            continue  # The reader has counted this row as skipped.
        name = "" if config.list_size else cell(row, "id_field", f"; {_NO_IDS}").strip()
        if not name and not config.list_size:
            raise UserError(f"{place}, row {number}: the id is empty; give every hypothesis its list's id")
        score = _score(cell(row, "score_field"), reading, f"row {number}")
        text = from_cell(text or "") if is_own_output else text or ""  # A tokenizer could count that space.
        yield Hypothesis(name, text, score, {key: value for key, value in row.items() if key in own})


def _score(text: str, reading: Reading, where: str) -> float:
    """Read a score. A decoder gives minus infinity to a hypothesis that it rules out."""
    with suppress(ValueError):
        if (number := float(text)) < math.inf:
            return number
    place = reading.span.file.place
    raise UserError(
        f"{place}, {where}: the score {text[:40]!r} is not a number such as -12.5 or -inf; mend it"
    )
