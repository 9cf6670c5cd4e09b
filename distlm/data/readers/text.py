"""Read the formats that are made of lines alone: plain text, Kaldi's `text` and CoNLL-U."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distlm.data.readers import spans
from distlm.data.readers.lines import blocks, is_clean, is_text, wrapped
from distlm.data.readers.spans import TREES, Reading, Rows
from distlm.data.tokens import from_buffers
from distlm.data.trees import CLOSE, MOST_WORDS

Group = tuple[int, list[str] | None]
"""A group is the number of its first line, and its lines, or None if it was skipped as bad."""

_COLUMNS, _ID, _FORM, _HEAD = 10, 0, 1, 6

Words = list[list[str]]
"""These are the columns of each word of a sentence in CoNLL-U."""


def read_text(reading: Reading) -> Iterator[Rows]:
    """Read plain text, in which a record is a line, a paragraph or the whole file."""
    if reading.config.joins_lines:
        for batch in _groups_of_lines(reading, ends_at_blank=reading.config.record == "paragraph"):
            yield Rows(pa.array([" ".join(lines or ()) for _, lines in batch], pa.large_string()))
    else:
        for first, block in blocks(reading, reading.config.wrap):
            yield Rows(_lines(reading, first, block))


def _lines(reading: Reading, first: int, block: str) -> pa.Array:
    width, skipped = reading.config.wrap, None if reading.config.keep_blank else ""
    if width or not is_clean(block):
        records = [
            record if is_text(reading, number, record) else skipped
            for number, line in enumerate(block.split("\n"), first)
            for record in (wrapped(line, width) if width else [line])
        ]
        return pa.array(records, pa.large_string())
    content = f"\n{block}\n".encode()
    breaks = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
    return from_buffers(content.replace(b"\n", b""), breaks - np.arange(len(breaks)))


def _groups_of_lines(reading: Reading, ends_at_blank: bool = True) -> Iterator[list[Group]]:
    """Yield batches of paragraphs, or else the whole file as one group. Blank lines are left out."""
    lines: list[str] | None = []
    start = size = 0
    for first, block in blocks(reading):
        batch: list[Group] = []
        for number, line in enumerate(block.split("\n"), first):
            if not line or line.isspace():
                if ends_at_blank and size:
                    batch.append((start, lines))
                    lines, size = [], 0
            elif lines is not None:
                start, size = start if size else number, size + len(line) + 1
                lines.append(line)
                if not is_text(reading, number, line):
                    lines = None
                elif size > spans.MAX_RECORD_CHARACTERS:
                    reading.reject_as_long(start)
                    lines = None
        if batch:
            yield batch
    if size or not ends_at_blank:
        yield [(start, lines)]


def read_kaldi(reading: Reading) -> Iterator[Rows]:
    """Read lines that each have an utterance's id, white space, and its text."""
    reading.columns.update(("id", "text"))
    for first, block in blocks(reading):
        rows = [
            dict(zip(("id", "text"), id_and_text(line), strict=True)) if is_text(reading, at, line) else None
            for at, line in enumerate(block.split("\n"), first)
            if line.strip()
        ]
        yield Rows(pa.array([row and row["text"] for row in rows], pa.large_string()), rows)


def id_and_text(line: str) -> tuple[str, str]:
    """Split a line after its first word. An utterance in which nothing was said has an id alone."""
    name, text, *_ = *line.split(None, 1), "", ""
    return name, text


def read_conllu(reading: Reading) -> Iterator[Rows]:
    """Read each sentence as a record: its words in order, or its parse tree if the format is `TREES`."""
    is_tree = reading.span.format == TREES
    for batch in _groups_of_lines(reading):
        texts = []
        for number, lines in batch:
            try:
                if words := _words(lines or []):
                    texts.append(_as_tree(words) if is_tree else " ".join(word[_FORM] for word in words))
            except ValueError as error:
                reading.reject(number, f"this sentence {error}; mend the file")
        yield Rows(pa.array(texts, pa.large_string()))


def _words(lines: list[str]) -> Words:
    """Return the words' columns. Comments, multiword tokens and empty nodes are left out."""
    rows = [line.split("\t") for line in lines if not line.startswith("#")]
    if any(len(row) < _COLUMNS for row in rows):
        raise ValueError(f"is not CoNLL-U, which has {_COLUMNS} columns with tabs between them")
    return [row for row in rows if row[_ID].isdecimal()]


def _as_tree(words: Words) -> str:
    """Write each word, then its dependents in the same way, and then the closing token."""
    if len(words) > MOST_WORDS:
        raise ValueError(f"is longer than the limit of {MOST_WORDS:,} words")
    dependents = defaultdict(list)
    for word in reversed(words):
        dependents[word[_HEAD]].append(word)
    tokens, waiting = [], list[list[str] | None](dependents.pop("0", []))
    while waiting:
        if (found := waiting.pop()) is None:
            tokens.append(CLOSE)
        else:
            form = "_".join(found[_FORM].split())
            tokens.append("<unk>" if form.lower() in ("", CLOSE) else form)
            waiting += [None, *dependents.pop(found[_ID], [])]
    if dependents:
        raise ValueError("has no parse tree, because a word's HEAD does not lead to 0")
    return " ".join(tokens)
