"""Read CoNLL-U, in which each sentence is a record: either its words in order, or its parse tree."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from distlm.data.readers.spans import Reading, Rows
from distlm.data.readers.text import groups_of_lines
from distlm.data.trees import CLOSE, MOST_WORDS

_COLUMNS, _ID, _FORM, _HEAD = 10, 0, 1, 6

Words = list[list[str]]


def _read(write: Callable[[Words], str], reading: Reading) -> Iterator[Rows]:
    for batch in groups_of_lines(reading):
        texts = []
        for number, lines in batch:
            try:
                texts += [write(words)] if (words := _words(lines or [])) else []
            except ValueError as error:
                reading.reject(number, f"this sentence {error}; mend the file")
        yield Rows(pa.array(texts, pa.large_string()))


def _words(lines: list[str]) -> Words:
    """Return the words' columns. Comments, multiword tokens and empty nodes are left out."""
    rows = [line.split("\t") for line in lines if not line.startswith("#")]
    if any(len(row) < _COLUMNS for row in rows):
        raise ValueError(f"is not CoNLL-U, which has {_COLUMNS} columns with tabs between them")
    return [row for row in rows if row[_ID].isdecimal()]


def _in_order(words: Words) -> str:
    return " ".join(word[_FORM] for word in words)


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


read, read_trees = partial(_read, _in_order), partial(_read, _as_tree)
