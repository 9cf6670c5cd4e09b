"""Match references to n-best lists: by id if the file has anything like ids, and only otherwise by order.

A file is divided into ids and texts in each way that its form allows, and the way that finds the most lists
is taken. Ids must then match exactly, because any guess would give a plausible and wrong error rate.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from distlm.config.schema import ReadingConfig
from distlm.data.readers import TABLES, cells_in, read_rows
from distlm.data.readers.delimited import NoHeaderError, tables_in
from distlm.data.readers.fields import MISSING, as_text, column_of, value_of
from distlm.data.readers.spans import SKIPPING_CURE, Reading, Span
from distlm.data.readers.text import id_and_text
from distlm.errors import UserError
from distlm.store.folder import Entry
from distlm.tools.rescoring.nbest import Lists, caseless, in_words, units_of, unmarked, words_of

_FEWEST_STRANGERS = 8
"""This many distinct first words that their lists lack are taken for ids, even if they hold no digit."""
_STM_LINE = re.compile(r"(\S+\s+){2}(\d*[^\d\s]\S*\s+\d+\s+\d+|\S+\s+[\d.]+\s+\d+\.\d+)(\s|$)")
"""Its columns start with a file, a channel, a speaker and two times."""
_LETTERS = re.compile(r"\w+")

log = logging.getLogger(__name__)


class Reference(NamedTuple):
    id: str
    text: str
    has_more_cells: bool = False


def read_references(file: Entry, lists: Lists) -> list[str]:
    """Return each list's reference."""
    config = lists.config
    kind, field = config.reference_format, config.reference_field
    # `format` and `skip_bad` are for the lists: a skipped reference would shift those after it.
    settings = ReadingConfig(
        "text" if kind == "lines" else kind,
        config.encoding,
        field or "text",
        record="line",
        quoting=config.quoting,
    )
    try:
        reading = Reading(Span.of(file, settings), settings, keeps_columns=True)
        if reading.span.format not in ("csv", "tsv") or field:
            texts = _from_rows(reading, lists)
        else:
            texts = _from_delimited(reading, lists)
    except UserError as error:  # The readers' cures name the settings of the lists.
        message = str(error).replace(SKIPPING_CURE, "")
        raise UserError(re.sub(r"\b(?:text_(field)|(format)(?==))", r"reference_\1\2", message)) from error
    if kind != "lines":
        _refuse_labels(file, texts, lists)
    # White space that no hypothesis has within its words is no token of the decoder's, so it separates words.
    spaces, used = (_other_spaces(each) for each in (texts, (each.text for each in lists.hypotheses)))
    if strange := used - spaces:
        log.warning("the lists have U+%04X in their words, and the references do not", ord(min(strange)))
    plain = dict.fromkeys(map(ord, spaces - used), " ")
    return in_words(unmarked([text.translate(plain) for text in texts]))


def _refuse_labels(file: Entry, texts: list[str], lists: Lists) -> None:
    """Refuse references whose lists have most of their words, but hardly ever the first or the last."""
    known = [
        [_letters(word) <= heard for word in text.split()]
        for text, heard in zip(texts, (_heard(lists, name) for name in lists.by_id), strict=True)
        if text.strip()
    ]
    if len(known) < _FEWEST_STRANGERS or 2 * sum(map(sum, known)) < sum(map(len, known)):
        return
    for at, verb in ((0, "starts"), (-1, "ends")):
        if sum(flags[at] for flags in known) < 0.1 * len(known):
            raise UserError(
                f"nearly every reference in {file.place} {verb} with a word that its list lacks; "
                "remove any ids or speakers, or if plain lines really are so, set reference_format=lines"
            )


def _from_delimited(reading: Reading, lists: Lists) -> list[str]:
    """Read CSV or TSV, which needs a header unless it has just ids and texts, or just texts."""
    file, settings = reading.span.file, ReadingConfig("text", reading.config.encoding)
    batches = read_rows(Reading(Span.of(file, settings), settings))
    lines = [line for rows in batches for line in rows.texts.to_pylist()]
    best = _most_matched(_divisions(lines), lists)
    is_whole = lists.by_id.keys() <= {each.id for each in best if not each.has_more_cells}
    if not is_whole and file.size is not None:
        with suppress(NoHeaderError):
            return _from_rows(reading, lists)
    cells = tables_in([f"{line}\n" for line in lines], ",")[0].rows
    if reading.span.format == "csv" and not is_whole and {len(row) for row in cells} == {1}:
        filled = iter(cells)
        lines = [next(filled, [""])[0] if line.strip('" ') else "" for line in lines]
    return _from_lines(file, lines, lists)


def _from_rows(reading: Reading, lists: Lists) -> list[str]:
    file, batches = reading.span.file, list(read_rows(reading))
    if reading.span.format not in TABLES:
        if lists.config.reference_field:
            raise UserError(f"reference_field names a column, and {file.place} is no table; set format=tsv")
        return _from_lines(file, [line for rows in batches for line in rows.texts.to_pylist()], lists)
    if reading.skipped:
        raise UserError(f"{reading.skipped.describe(reading.span)}; give every reference its text")
    rows = [
        (text or "", cells)
        for batch in batches
        for text, cells in cells_in(batch)
        if any(as_text(cell).strip() for cell in cells.values())
    ]
    header = rows[0][1] if rows else {}
    names = (lists.config.id_field, "id")
    named = [name for name in names if not name.isdecimal() and value_of(header, name) is not MISSING][:1]
    others = [name for name in header if name != column_of(header, reading.config.text_field)]
    divisions = [
        [Reference(as_text(value_of(cells, name)).strip(), text) for text, cells in rows]
        for name in named or others
    ]
    best = _most_matched(divisions, lists)
    if named or _share_matched(best, lists) >= 0.5:
        return _by_id(file, best, lists, "" if named else "name the column of ids `id`")
    return _by_order(file, [text for text, _ in rows], lists)


def _from_lines(file: Entry, lines: list[str], lists: Lists) -> list[str]:
    filled = [line for line in lines if line.strip() and not line.startswith(";;")]  # STM's comments
    if 2 * sum(bool(_STM_LINE.match(line)) for line in filled) > len(filled):
        raise UserError(
            f"{file.place} is STM, whose speakers and times would count as words; "
            "leave only a list's id and its text on each line"
        )
    if lists.config.reference_format != "lines":
        divisions = list(_divisions(lines))
        heard = [_heard(lists, name) for name in _in_order(lists)]
        has_tabs = any("\t" in line.strip() for line in lines)
        for division in (_most_matched(divisions, lists), *divisions):
            if has_tabs or _share_matched(division, lists) == 1 or _has_ids(division, lists, heard):
                return _by_id(file, division, lists, "if the file has no ids, set reference_format=lines")
    return _by_order(file, lines, lists)


def _divisions(lines: list[str]) -> Iterator[list[Reference]]:
    """Yield the lines as references, divided in each way that may apply. An id is empty if there is none."""
    lines = [line for line in lines if line.strip()]

    def split_at(separator: str) -> list[Reference]:
        parts = (line.partition(separator) for line in lines)
        return [Reference(name.strip(), text, separator in text.strip()) for name, _, text in parts]

    def as_cells(delimiters: str, order: int = 1) -> Iterator[list[Reference]]:
        for table in tables_in([f"{line}\n" for line in lines], delimiters, strict=True):
            rows = (row[::order] for row in table.rows)
            yield [
                Reference(name.strip(), rest[0], any(rest[1:])) if rest else Reference("", name)
                for name, *rest in rows
            ]

    # A spreadsheet quotes a cell that has quotes, which it doubles, or that goes on in the next line.
    if any('\t"' in line and ('""' in line or line.count('"') == 1) for line in lines):
        yield from as_cells("\t")
    for separator in ("\t", "|||"):
        if any(separator in line.strip() for line in lines):
            yield split_at(separator)
    yield [Reference(*id_and_text(line)) for line in lines]
    ends = (line.rstrip().rpartition("(") for line in lines)  # In sclite's trn, `(ID)` ends the line.
    yield [
        Reference(end[:-1].strip() if mark and end.endswith(")") else "", text) for text, mark, end in ends
    ]
    yield from (division for order in (1, -1) for division in as_cells(",;|\t", order))


def _most_matched(divisions: Iterable[list[Reference]], lists: Lists) -> list[Reference]:
    return max(divisions, key=lambda each: _share_matched(each, lists), default=[])


def _share_matched(references: list[Reference], lists: Lists) -> float:
    return len(lists.by_id.keys() & {each.id for each in references}) / len(lists.by_id)


def _has_ids(references: list[Reference], lists: Lists, heard: list[set[str]]) -> bool:
    """Tell ids from words of the text, which a line's own list would mostly have among those it `heard`."""
    strangers = [
        name
        for (name, *_), words in zip(references, heard, strict=False)
        if not _letters(name) <= words and (name in lists.by_id or " " not in name)
    ]
    judged = min(len(references), len(lists.by_id))
    likely = [name for name in strangers if name in lists.by_id or any(map(str.isdigit, name))]
    is_all_strange = len(set(strangers)) == judged >= _FEWEST_STRANGERS
    return 2 * len(likely) > judged or 2 * len(lists.by_id.keys() & strangers) >= judged > 0 or is_all_strange


def _heard(lists: Lists, name: str) -> set[str]:
    return _letters(" ".join(f"{each.text} {each.words}" for each in lists.by_id[name]))


def _letters(text: str) -> set[str]:
    """Return a text's words, without their case and punctuation."""
    return set(_LETTERS.findall(" ".join(units_of(caseless(text)))))


def _by_id(file: Entry, references: list[Reference], lists: Lists, other_cure: str) -> list[str]:
    counts = Counter(each.id for each in references)
    if twice := [name for name in lists.by_id if counts[name] > 1]:
        raise UserError(f"{file.place} has the id {twice[0][:80]!r} twice; give one reference for each")
    # The first row may be a header.
    unused = [
        each.id
        for at, each in enumerate(references)
        if each.id not in lists.by_id and (at or not each.id.isalpha())
    ]
    if missing := [name for name in lists.by_id if name not in counts]:
        instead = "".join(f", and no list has its id {name[:80]!r}" for name in unused[:1])
        cures = "; ".join(filter(None, ["write the ids alike in both files", other_cure]))
        raise UserError(
            f"{file.place} has no reference for {len(missing):,} of {len(lists.by_id):,} lists, "
            f"such as the id {missing[0][:80]!r}{instead}; {cures}"
        )
    by_id = {each.id: each for each in references}
    if crowded := [name for name in lists.by_id if by_id[name].has_more_cells]:
        raise UserError(
            f"{file.place} has more cells than an id and a text for {crowded[0][:80]!r}; "
            "give the text's column, as in reference_field=3, or quote a text that holds the separator"
        )
    if unused:
        log.warning(
            "left out %d lines of %s that have no list, such as %r", len(unused), file.place, unused[0][:80]
        )
    return [by_id[name].text for name in lists.by_id]


def _by_order(file: Entry, lines: list[str], lists: Lists) -> list[str]:
    count, filled = len(lists.by_id), [line for line in lines if line.strip()]
    if len(filled) == count:
        lines = filled
    if len(lines) < count or "".join(lines[count:]).strip():
        raise UserError(
            f"{file.place} has {len(filled):,} references for {count:,} lists; "
            "give a line for each, or start each line with its id and a tab"
        )
    by_id = dict(zip(_in_order(lists), lines, strict=False))
    return [by_id[name] for name in lists.by_id]


def _in_order(lists: Lists) -> list[str]:
    """Return the ids in the order of a file that has none: by number if they count from 0."""
    numbers = list(map(str, range(len(lists.by_id))))
    return numbers if lists.by_id.keys() == set(numbers) else list(lists.by_id)


def _other_spaces(texts: Iterable[str]) -> set[str]:
    return set(filter(str.isspace, set("".join(word for text in texts for word in words_of(text)))))
