"""Judge from a file's first records whether it was read as its owner meant. A hint never changes the data."""

import itertools
import re
from collections.abc import Iterator

import pyarrow as pa

from distlm.config.schema import ReadingConfig
from distlm.corpus.readers.spans import USUAL_WRAP
from distlm.corpus.words import is_split_again

# These are the scripts from Thai to Burmese, and Khmer, the kana and the Han characters.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_UNSPACED_LETTERS = 5  # Words in those scripts are shorter than this on average, once they are spaced.
_CLOSING_TAG = re.compile(r"</(?!s>)[A-Za-z][\w:]*>")
_ID = re.compile(r"\S*\d\S*(?=\s|$)")
_JSON_ARRAY = re.compile(r'\s*\[\s*\{\s*"[^"]*"\s*:')
_CSV_HEADER = re.compile(r'[\w"]*([,;])"?[^\W\d][\w",;]*')
_SENTENCE_END = re.compile(r"[.!?\u3002]\W*$")
_WIDEST_WRAPPED_LINE = 120
_CONLLU_TABS = 9
_LONG_LINE_BYTES = 2**17


def of_tokens(records: list[str], tokenizer: str) -> Iterator[str]:
    """Yield what seems amiss with the tokenizer, and the cure, as sentences that follow the file's name."""
    text = " ".join(records)
    if tokenizer == "words" and is_split_again(pa.array(records, pa.large_string())):
        yield (
            "looks already tokenised, and some of its tokens were split again; "
            "keep them with tokenizer=whitespace"
        )
    if tokenizer != "hf" and len(_UNSPACED.findall(text)) > _UNSPACED_LETTERS * len(text.split()):
        yield (
            "is in a script without spaces, so its tokens are not words; "
            "split it into subwords with tokenizer=hf tokenizer.path=TOKENIZER"
        )


def of_plain_text(records: list[str], mean_bytes: float, config: ReadingConfig) -> Iterator[str]:
    """Do the same for the form of a file that was taken to be plain text, unless the user said that it is."""
    if config.format != "auto":
        return
    if len(_CLOSING_TAG.findall(" ".join(records))) > 1 + len(records) // 100:
        yield "looks like HTML or XML, and its tags became words; extract its text first"
    elif _JSON_ARRAY.match("".join(records[:3])):
        yield "looks like a JSON array, and its keys became words; give it the suffix .json"
    elif config.joins_lines or config.wrap:
        return
    elif mean_bytes > _LONG_LINE_BYTES:
        yield f"has very long lines, each of which falls in one split; cut them up with wrap={USUAL_WRAP}"
    elif hint := _form_of_lines(records):
        yield hint


def _form_of_lines(lines: list[str]) -> str | None:
    rows = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    if len(rows) < 2:
        return None
    tabs = {row.count("\t") for row in rows}
    if tabs == {_CONLLU_TABS}:
        return "looks like CoNLL-U, and its tags became words; read it with format=conllu"
    header = _CSV_HEADER.fullmatch(rows[0])
    is_csv = header and all(header[1] in row for row in rows)
    if is_csv or (len(tabs) == 1 and tabs != {0}):
        kind = "csv" if is_csv else "tsv"
        cure = f"read one with format={kind} text_field=NUMBER, or its name if there is a header"
        return f"looks like a table, and all its columns became words; {cure}"
    ids = {found[0] for row in rows if (found := _ID.match(row))}
    if len(ids) == len(rows) and any(" " in row for row in rows):
        return "seems to start each line with an id, and the ids became words; drop them with format=kaldi"
    if _is_hard_wrapped(lines):
        return "looks hard-wrapped, and each line became a record; join the lines with record=paragraph"
    return None


def _is_hard_wrapped(lines: list[str]) -> bool:
    """Say whether blank lines part the text into paragraphs of short lines, which break in mid-sentence."""
    groups = itertools.groupby(map(str.strip, lines), bool)
    paragraphs = [list(group) for is_filled, group in groups if is_filled]
    breaks = [
        len(line) <= _WIDEST_WRAPPED_LINE and not _SENTENCE_END.search(line) and not following[0].isupper()
        for paragraph in paragraphs
        for line, following in itertools.pairwise(paragraph)
    ]
    return len(paragraphs) > 1 and sum(breaks) > max(1, len(breaks) / 3, len(paragraphs) / 4)
