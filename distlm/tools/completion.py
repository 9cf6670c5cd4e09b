"""In sentence completion, each candidate fills the gap in turn, and the likeliest whole sentence wins."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from distlm.config.schema import CompleteConfig, ReadingConfig
from distlm.data.readers import TABLES, cells_in, read_rows
from distlm.data.readers.delimited import NoHeaderError
from distlm.data.readers.fields import MISSING, MOST_SHOWN, as_text, column_of, no_such_field, value_of
from distlm.data.readers.spans import Reading, Span
from distlm.data.tokens import as_records
from distlm.errors import UserError
from distlm.scoring.scorer import Marks, Scorer, join_scores
from distlm.store.folder import Entry
from distlm.tables import Row

_GAP = re.compile(r"_{3,}")
_ID, _ANSWER = "id", "answer"
_STEMS = "opt|option|choice|candidate|alternative|answer|ending|word"
_LABEL = re.compile(rf"(|{_STEMS})[-_ .(]*([a-z]|\d+)")
"""This matches the name of a candidate's column, as a stem and a letter or a number."""


class Question(NamedTuple):
    id: str
    before: str
    after: str
    candidates: dict[str, str]
    """These are by the name of their column."""
    answer: str | None = None


class Accuracy(NamedTuple):
    questions: int
    correct: int
    tied: int
    accuracy: float
    standard_error: float
    chance: float


def read_questions(file: Entry, config: CompleteConfig) -> list[Question]:
    if not (rows := list(_rows(file, config))):
        raise UserError(f"there is no question in {file.place}")
    columns = _candidate_columns([cells for _, _, cells in rows], config, file)
    questions, key = [], {}
    for name, text, cells in rows:
        where = f"{file.place}: question {name}"
        if len(parts := _GAP.split(text)) != 2:
            raise UserError(f"{where} has {len(parts) - 1} gaps; mark exactly one with ___")
        found: dict[str, str] = {}
        for column in columns:
            if isinstance(value := value_of(cells, column), list):
                found |= {str(number): _text(item) for number, item in enumerate(value, len(found) + 1)}
            else:
                found[column] = _text(value)
        if len(candidates := {column: value for column, value in found.items() if value}) < 2:
            raise UserError(f"{where} has fewer than two candidates; give each a column")
        questions.append(Question(name, parts[0], parts[1], candidates))
        key[name] = _cell(cells, _ANSWER)
    return _answered(questions, key, file)


def _candidate_columns(rows: list[dict[str, Any]], config: CompleteConfig, file: Entry) -> list[str]:
    """Return the given columns, or else the only list of options or the only series, such as a, b, c."""
    names = list(dict.fromkeys(name for cells in rows for name in cells))
    if given := config.candidates:
        by_bare_name = {_bare(name): name for name in names}
        columns = [name if name in names else by_bare_name.get(_bare(name), name) for name in given]
        for column in columns:
            if all(value_of(cells, column) is MISSING for cells in rows):
                raise UserError(f"{file.place}: {no_such_field(column, names, 'each of candidates')}")
        return columns
    others = [name for name in names if _bare(name) not in (_ID, _ANSWER, _bare(config.text_field))]
    lists = [name for name in names if any(isinstance(cells.get(name), list) for cells in rows)]
    groups = [[name] for name in lists if others == [name] or re.fullmatch(f"({_STEMS})s", _bare(name))]
    series = defaultdict[str, dict[str, int]](dict)
    for name in names:
        if match := _LABEL.fullmatch(_bare(name)):
            stem, label = match.groups()
            series[stem][name] = int(label) if label.isdecimal() else ord(label) - ord("a")
    for places in series.values():
        count = len(places)
        if count > 1 and sorted(places.values()) in (list(range(count)), list(range(1, count + 1))):
            groups.append(list(places))
    if len(groups) != 1:
        raise UserError(
            f"cannot tell which columns of {file.place} hold the candidates; name them, as in "
            f"candidates=[a,b,c], from {', '.join(repr(name[:40]) for name in names[:MOST_SHOWN])}"
        )
    return groups[0]


def read_key(file: Entry, questions: Sequence[Question], config: ReadingConfig) -> list[Question]:
    try:
        key = {name: answer for name, answer, _ in _rows(file, replace(config, text_field=_ANSWER))}
    except UserError as error:  # `text_field` is for the questions, so that cure would not work.
        cure = f"give the name {_ANSWER!r} to"
        message = error.cause if isinstance(error, NoHeaderError) else str(error)
        raise UserError(message.replace("set text_field to", cure)) from error
    if missing := [each.id for each in questions if each.id not in key]:
        raise UserError(
            f"{file.place} has no answer for {len(missing):,} of the ids, such as {missing[0]}; add them"
        )
    return _answered(questions, key, file)


def _answered(questions: Sequence[Question], key: dict[str, str], file: Entry) -> list[Question]:
    """Read a key in one way throughout: as the names of columns, or as the candidates themselves."""
    asked = [each for each in questions if key[each.id]]

    def reading(matches: Callable[[str, str, str], bool]) -> dict[str, str]:
        return {
            each.id: name
            for each in asked
            for name, text in each.candidates.items()
            if matches(name, text, key[each.id])
        }

    named = reading(lambda name, _, given: _bare(name) == _bare(given))
    spelt = reading(lambda _, text, given: text == given)
    if len(named) == len(spelt) == len(asked) and named != spelt:
        raise UserError(f"the answers in {file.place} may name columns or candidates; rename the columns")
    found = max(named, spelt, key=len)
    if odd := next((each for each in asked if each.id not in found), None):
        names = ", ".join(odd.candidates if found is named else odd.candidates.values())
        raise UserError(
            f"{file.place}: the answer {key[odd.id]!r} to question {odd.id} is none of its candidates; "
            f"give one of {names}"
        )
    return [each._replace(answer=found.get(each.id)) for each in questions]


def choose(questions: Sequence[Question], scorer: Scorer) -> list[Row]:
    """Return each question's `id`, the `choice` and its `text`, and every candidate's `log10_probs`."""
    sentences = [each.before + text + each.after for each in questions for text in each.candidates.values()]
    scores, choices = iter(join_scores(scorer.scores(as_records(sentences), Marks())).log10_prob.tolist()), []
    for each in questions:
        own = {name: next(scores) for name in each.candidates}
        best = max(own, key=own.__getitem__)
        choices.append({"id": each.id, "choice": best, "text": each.candidates[best], "log10_probs": own})
    return choices


def marked(questions: Sequence[Question], choices: Sequence[Row]) -> Accuracy | None:
    """Mark the questions that have an answer, if any do. One whose best candidates tie counts as wrong."""
    correct, tied, chances = 0, 0, []
    for question, row in zip(questions, choices, strict=True):
        if question.answer:
            scores = row["log10_probs"]
            best = {question.candidates[name] for name in scores if scores[name] == scores[row["choice"]]}
            correct += best == {question.candidates[question.answer]}
            tied += len(best) > 1
            chances.append(1 / len(scores))
    if not chances:
        return None
    share = correct / len(chances)
    return Accuracy(
        len(chances), correct, tied, share, math.sqrt(share * (1 - share) / len(chances)), fmean(chances)
    )


def _rows(file: Entry, config: ReadingConfig) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the id, the text and the other cells of each row with text. Ids count from 1 by default."""
    reading, seen = Reading(Span.of(file, config), config, keeps_columns=True), set[str]()
    if reading.span.format not in TABLES:
        raise UserError(
            f"{file.place} is not a table; give CSV, TSV, JSON, Parquet or Arrow, or set format=csv"
        )
    for text, cells in (each for rows in read_rows(reading) for each in cells_in(rows)):
        if text and text.strip():
            name, own = _cell(cells, _ID) or str(len(seen) + 1), column_of(cells, config.text_field)
            if name in seen:
                raise UserError(f"{file.place} has the id {name} twice; give each row its own")
            seen.add(name)
            yield name, text.strip(), {key: value for key, value in cells.items() if key != own}


def _text(value: Any) -> str:
    return as_text(value).strip()


def _cell(cells: dict[str, Any], name: str) -> str:
    return _text(value_of(cells, name))


def _bare(name: str) -> str:
    return name.strip("()[]. ").lower()
