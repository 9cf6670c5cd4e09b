"""Judge the form of a file whose name gives none, in one way for every command, span and pipe.

A form that is certain is read as that. One that is likely, or that distlm does not read, is refused, because
its ids, tags or columns would become words. `format=text` and `record=line` take the lines as they are.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean, median
from typing import Any, TypeVar

from distlm.config.schema import ReadingConfig
from distlm.data.readers.delimited import tables_in
from distlm.data.readers.lines import blocks
from distlm.data.readers.spans import AS_LINES, JOINED, Reading
from distlm.errors import UserError

Config = TypeVar("Config", bound=ReadingConfig)

_AS_TRAINED = {f"{record}, as trained": record for record in ("line", "paragraph", "file")}
"""These stand in for `record=auto` when a model's records are known. They yield to a file's own form."""
_JUDGED_CHARACTERS, _JUDGED_ROWS = 2**15, 100

_OBJECT = re.compile(r"""\s*\{\s*("[^"]*"|'[^']*')\s*:.*\}\s*""")
_CONLLU_WORD = re.compile(r"\d+([-.]\d+)?(\t[^\t]*){9}")
_CLOSING_TAG = re.compile(r"</(?!s>)[A-Za-z][\w:]*>")
_CSV_HEADER = re.compile(r'[\w"]*([,;])"?[A-Za-z_][\w",;]*', re.ASCII)
_LIST_ITEM = re.compile(r"(\W|\(?\w+[.):])\t")
# An utterance's id has a letter and a digit, or is a chain of numbers as in LibriSpeech, or a padded one.
_ID = re.compile(
    r"(?ai)(?=.*\d)(?=.*[a-z])\w([\w-]*|(?=.*\d{4})[\w./-]*\w)|(?=.{9})\d+([-_]\d+){2,}|\d+_\d+|0\d{4,}"
)
_DATE_OR_ORDINAL = re.compile(
    r"(?ai)\d{4}([-_./]\d\d?){2}(T.*)?|\d\d?[-_./]\w{1,9}[-_./](\d\d){1,2}|\d+(-\d+)?[a-z]{1,2}"
    r"|[a-z]{0,9}[-./]?(1\d|20)\d\d(-?[a-z]\d\d?)?"
)
_DIGITS = re.compile(r"\d+")
_CERTAIN_ID_DIGITS, _LIKELY_IDS = 4, 10
_NEARLY_ALL = 0.9
_FEW_LINES = 20  # A longer group of lines is seldom one paragraph.
_OPENINGS = {
    r"WARC/\d\.\d\nWARC-": ("a WARC or WET archive", "read it with format=warc"),
    r'<doc id="': ("WikiExtractor's XML", "run WikiExtractor with --json"),
    r"(?i)<(\?xml|!doctype|html)\b": ("HTML or XML", "extract its text first"),
    r'\[\s*\{\s*"[^"]*"\s*:|\[[ \t]*\n\s*"': ("a JSON array", "give the file the suffix .json"),
    r'\{[ \t]*\n\s*"[^"]*"\s*:': ("one JSON document", "write one JSON object a line"),
    r"__label__": ("labelled for fastText", "remove the labels first"),
}

_SENTENCE_END = re.compile(r"[.!?\u3002]\W*$")
_LONGEST_SENTENCE, _LONGEST_PARAGRAPH = 200, 50
"""These are typical lengths, in characters and in lines."""
_WIDTHS, _RAGGED_WIDTHS = range(30, 133), range(60, 133)
_FEWEST_BREAKS, _LONGEST_WORD = 4, 15


def as_trained(config: Config, trained: Mapping[str, Any]) -> Config:
    """Return the settings for reading text for a model, given those with which its training text was read.

    Only what makes a record carries over, and only if it is not set. The other settings describe a file.
    """
    unset = [name for name in ("keep_blank", "split_lines") if getattr(config, name) is None]
    changes: dict[str, Any] = {name: bool(trained.get(name)) and not config.joins_lines for name in unset}
    record = trained.get("record", "auto")
    if record == "auto" and trained.get("format") == "text":
        record = "line"
    if config.record == "auto" and record != "auto":
        changes["record"] = f"{record}, as trained"
    return replace(config, **changes)


def judge(reading: Reading) -> None:
    """Give the reading the format and the records that its file's first lines show, or refuse the file."""
    span, config = reading.span, reading.config
    if span.format != "text" or (config.format == "text" and config.record not in _AS_TRAINED):
        return
    lines = _first_lines(reading)
    found = _format_of(lines, reading) if config.format == "auto" else "text"
    if found == "text" and (record := _joined_record(lines, reading)):
        found, reading.config = JOINED, replace(config, record=record)
    reading.span = replace(span, format=found)


def _first_lines(reading: Reading) -> list[str]:
    """Return the whole file's first lines, or those that have come if it is a pipe whose writer waits."""
    if reading.span.stop is not None:
        reading = Reading(replace(reading.span, start=0, stop=None), replace(reading.config, skip_bad=True))
    rest, first, text = blocks(reading, reading.config.wrap), [], ""
    for number, block in rest:
        first.append((number, block))
        text += f"{block}\n"
        if len(text) > _JUDGED_CHARACTERS or reading.awaited_line:
            break
    reading.unread = itertools.chain(first, rest)
    return text[: text.find("\n", _JUDGED_CHARACTERS)].split("\n")


def _format_of(lines: list[str], reading: Reading) -> str:
    def refusal(form: str, cure: str) -> UserError:
        return UserError(f"{reading.span.file.place} seems to be {form}; {cure}, {AS_LINES}")

    filled = list(itertools.islice(filter(str.strip, lines), _JUDGED_ROWS))
    if 2 * sum(1 for line in filled if _OBJECT.fullmatch(line)) > len(filled):
        return "jsonl"
    if reading.config.record == "line":
        return "text"
    start = "\n".join(filled).lstrip()
    for pattern, (form, cure) in _OPENINGS.items():
        if re.match(pattern, start):
            raise refusal(form, cure)
    if start.startswith("<") and len(_CLOSING_TAG.findall(start)) > max(2, len(filled) // 2):
        raise refusal("HTML or XML", "extract its text first")
    rows = [line.strip() for line in filled if not line.startswith("#")]
    if len(rows) < 2:
        return "text"
    if all(map(_CONLLU_WORD.fullmatch, rows)):
        return "conllu"
    if ids := _utterance_ids(rows):
        if len(ids) == len(rows) and all(sum(map(str.isdigit, name)) >= _CERTAIN_ID_DIGITS for name in ids):
            return "kaldi"
        if len(ids) >= _LIKELY_IDS or len({name[0] for name in ids}) == 1:
            raise refusal(f"Kaldi's text, with ids such as {ids[0][:40]!r}", "drop them with format=kaldi")
    if kind := _table_format(rows):
        cure = f"read a column with format={kind} text_field=NUMBER, or its name if there is a header"
        raise refusal("a table", cure)
    return "text"


def _utterance_ids(rows: list[str]) -> list[str]:
    """Return the ids that start nearly all the rows, if they are distinct and unlike the words after them."""
    starts = [row.split(None, 1) for row in rows if row.count("\t") < 2]
    ids = [name for name, *_ in starts if _ID.fullmatch(name)]
    if len(set(ids)) <= _NEARLY_ALL * len(rows) or all(map(_DATE_OR_ORDINAL.fullmatch, ids)):
        return []
    words = _DIGITS.sub("0", " ".join(text for _, *rest in starts for text in rest)).split()
    return ids if words and {_DIGITS.sub("0", name) for name in ids}.isdisjoint(words) else []


def _table_format(rows: list[str]) -> str | None:
    def is_even(delimiter: str, quoting: bool = False) -> bool:
        return tables_in(rows, delimiter, quoting)[0].evenness > _NEARLY_ALL

    if is_even("\t") and not all(map(_LIST_ITEM.match, rows)):
        return "tsv"
    header = _CSV_HEADER.fullmatch(rows[0])
    return "csv" if is_even("|") or (header and is_even(header[1], quoting=True)) else None


def _joined_record(lines: list[str], reading: Reading) -> str | None:
    """Return the kind of record into which the lines are to be joined, if there is one."""
    config = reading.config
    record = _AS_TRAINED.get(config.record)
    if config.keep_blank or config.split_lines or config.wrap:
        return None
    is_whole = sum(map(len, lines)) + len(lines) <= _JUDGED_CHARACTERS
    if record in ("paragraph", "file"):
        is_unparted = len(lines) > _FEW_LINES and not _has_paragraphs(lines)
        is_wrapped = _is_hard_wrapped(lines, is_whole and not is_unparted)
        if is_wrapped and is_unparted and record == "paragraph":
            raise UserError(
                f"{reading.span.file.place} is hard-wrapped, but no blank lines part the paragraphs that the "
                "model expects; add them, or set record=file for one record or record=line for many"
            )
        return record if is_wrapped or _has_paragraphs(lines, _FEW_LINES) else None
    if config.record != "auto" or not (_has_paragraphs(lines) and _is_hard_wrapped(lines, is_whole)):
        return None
    if reading.follows_pipe:  # Results that come without their text are matched to it by counting.
        raise UserError(
            f"{reading.span.file.place} is hard-wrapped, and the model is not known to be of paragraphs; "
            "set record=paragraph for a result for each paragraph, or record=line for one for each line"
        )
    return "paragraph"


def _has_paragraphs(lines: list[str], most_lines: int = _LONGEST_PARAGRAPH) -> bool:
    """Say whether blank lines part the text into groups of lines, which are not paragraphs themselves."""
    paragraphs = _paragraphs(lines)
    lengths = [len(line) for paragraph in paragraphs for line in paragraph[:-1]]
    is_parted = len(paragraphs) > 1 and 0 < len(lengths) < most_lines * len(paragraphs)
    return is_parted and median(lengths) <= _LONGEST_SENTENCE


def _is_hard_wrapped(lines: list[str], is_whole: bool) -> bool:
    """Say whether lines break in mid-sentence where the next word would not fit, until a paragraph ends.

    Verse has lines of like lengths too, but they start with capitals, or a stanza's last is no shorter.
    """
    paragraphs = [paragraph for paragraph in _paragraphs(lines) if len(paragraph) > 1]
    breaks = [pair for paragraph in paragraphs for pair in itertools.pairwise(paragraph)]
    last_lines = [paragraph[-1] for paragraph in (paragraphs if is_whole else paragraphs[:-1])]
    if len(breaks) < _FEWEST_BREAKS:
        return False
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 95 // 100]
    needed = [len(line) + 1 + min(len(following.split()[0]), _LONGEST_WORD) for line, following in breaks]
    # A book may have been wrapped by hand, and starts with a table of contents.
    margin, share = (width * 0.9, 2 / 3) if width in _RAGGED_WIDTHS else (width, 0.9)
    fewest = min(share * len(breaks) + 1, len(breaks))
    if width not in _WIDTHS or sum(length > margin for length in needed) < fewest:
        return False
    if fmean(following.lstrip()[0].isupper() and not following.isupper() for _, following in breaks) > 2 / 3:
        return False
    if fmean(bool(_SENTENCE_END.search(line[-8:])) for line, _ in breaks) > 1 / 3:
        return False
    if not last_lines:
        return True
    is_exact = min(needed) > width and all(_SENTENCE_END.search(line[-8:]) for line in last_lines)
    return is_exact or fmean(len(line) < width * 3 / 4 for line in last_lines) >= 1 / 3


def _paragraphs(lines: list[str]) -> list[list[str]]:
    return [list(group) for is_filled, group in itertools.groupby(map(str.rstrip, lines), bool) if is_filled]
