"""Pretrained word vectors are read from the text formats of word2vec, GloVe and fastText."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distlm.config.schema import ReadingConfig
from distlm.corpus.readers.lines import blocks
from distlm.corpus.readers.spans import Reading, Span
from distlm.corpus.vocabulary import SPECIAL_WORDS, Vocabulary
from distlm.errors import UserError
from distlm.store.folder import Folder

_UNWRITABLE = re.compile(r"[\s\x00-\x1f\x7f]|\\(?=u[0-9a-f]{4})")
_HEADER = re.compile(r"(\d+) (\d+)")
_GAPS = re.compile(r"[ \t]{2,}|\t")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")
_SAME_CASE, _OTHER_CASE = 2, 1


class InitialFeatures(NamedTuple):
    words: np.ndarray
    values: np.ndarray
    """These are float32, with shape (words, features)."""


def escaped(word: str) -> str:
    """Escape a word's white space, at which readers would split it, and whatever looks like an escape."""
    return _UNWRITABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", word)


def read_vectors(place: Folder, vocabulary: Vocabulary, width: int) -> InitialFeatures:
    """Give each word the first vector with its spelling, or else the first that differs only in case."""
    spellings, ids = list(map(escaped, vocabulary.words.to_pylist())), defaultdict(list)
    for index, word in enumerate(spellings):
        ids[word.lower()].append(index)
    values, matches = np.zeros((len(spellings), width), np.float32), np.zeros(len(spellings), np.int8)
    for number, word, numbers in _entries(place, width):
        for index in ids.get(word.lower(), ()):
            if (match := _SAME_CASE if word == spellings[index] else _OTHER_CASE) > matches[index]:
                matches[index], values[index] = match, _vector(numbers, f"{place}, line {number}")
    if not matches[len(SPECIAL_WORDS) :].any():
        raise UserError(
            f"{place} has no word of the vocabulary; give vectors for this language and tokenizer"
        )
    return InitialFeatures(np.flatnonzero(matches), values[matches > 0])


def _entries(place: Folder, width: int) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each line's number, its word and the components of its vector.

    Some of GloVe's words hold spaces, and word2vec may cut one within a character. Those match no word.
    """
    lines, count = _lines(place), 0
    if not (first := next(lines, None)):
        raise UserError(f"{place} is empty; give a text file of word vectors")
    header = _HEADER.fullmatch(first[1])
    if (found := int(header[2]) if header else first[1].count(" ")) != width:
        cure = f"set model.features={found}" if found else "give lines of a word and its numbers"
        raise UserError(f"{place} has vectors of {found} numbers, and the model {width}; {cure}")
    for number, line in lines if header else itertools.chain([first], lines):
        word, *numbers = line.rsplit(" ", width)
        if len(numbers) < width or ((extra := word.split(" ")[1:]) and all(map(_NUMBER.fullmatch, extra))):
            raise UserError(f"{place}, line {number}: not a word and {width} numbers; mend it")
        count += 1
        yield number, word, numbers
    if header and count < int(header[1]):
        raise UserError(
            f"{place} declares {int(header[1]):,} vectors and has {count:,}; mend line 1, or copy it again"
        )


def _lines(place: Folder) -> Iterator[tuple[int, str]]:
    if not (entry := place.entry()) or entry.is_folder:
        raise UserError(
            f"{place} is not a file; set train.init_features to lsi, or to a file of word vectors"
        )
    config = ReadingConfig(format="text")
    reading = Reading(Span.of(entry, config), config)
    if reading.is_binary():
        raise UserError(
            f"{place} is not UTF-8 text; unzip it, or give the vectors in text format and not in binary"
        )
    for first, block in blocks(reading):
        for number, line in enumerate(_GAPS.sub(" ", block).split("\n"), first):
            if line := line.strip(" "):
                yield number, line


def _vector(numbers: list[str], where: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            vector = np.array(numbers, np.float32)
    except ValueError as error:
        raise UserError(f"{where}: {error}; mend it") from error
    if not np.isfinite(vector).all():
        raise UserError(f"{where}: a number is not finite; mend it")
    return vector
