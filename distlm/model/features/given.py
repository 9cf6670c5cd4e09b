"""A network's first features can be given: by a file of word vectors, or by latent semantic indexing.

Vectors are read from word2vec's two formats, and from the text of GloVe and fastText.
"""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distlm.data.dataset import Dataset
from distlm.data.readers.lines import blocks, is_clean
from distlm.data.readers.spans import Reading, whole_file
from distlm.data.vocabulary import SPECIAL_WORDS, Vocabulary
from distlm.errors import UserError
from distlm.extras import require_extra
from distlm.store.folder import Folder

_UNWRITABLE = re.compile(r"[\s\x00-\x1f\x7f]|^\ufeff|\\(?=u[0-9a-f]{4})")
_ESCAPE = re.compile(r"\\u([0-9a-f]{4})")
_HEADER = re.compile(r" ?([0-9]{1,30}) ([0-9]{1,30}) ?")
_GAPS = re.compile(r"[ \t]{2,}|\t")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_NUMERIC_END = re.compile(rb"[ \t][-+.,0-9eE]+$")
_PLAIN_ASCII = re.compile(rb"[ -~\s]*")
_READ_BYTES = 2**16  # No word of a binary file is longer than this.
_SAME_CASE, _OTHER_CASE = 2, 1

_LSI_WINDOW, _LSI_MAX_TOKENS = 2, 5_000_000
_LSI_SMOOTHING = 0.75  # Neighbours' frequencies are raised to this power, lest rare ones dominate.
_LSI_ROOT_MEAN_SQUARE = 0.2

_Entries = Iterator[tuple[int, str, list[str] | bytes]]
"""An entry is a line's or a binary vector's number, its word, and its components as they are written."""

log = logging.getLogger(__name__)


class InitialFeatures(NamedTuple):
    words: np.ndarray
    values: np.ndarray
    """These are float32, with shape (words, features)."""


def lsi_features(data: Dataset, width: int) -> InitialFeatures:
    """Factorise each word's positive pointwise mutual information with the words before and after it."""
    require_extra("analysis", "train.init_features=lsi")
    from scipy import sparse
    from sklearn.utils.extmath import randomized_svd

    size = data.vocab_size + 1  # The start mark has a row too.
    if width > size:
        raise UserError(f"LSI finds at most {size} features in this vocabulary; lower model.features")
    contexts, targets = data.split("train", _LSI_WINDOW + 1).sample(_LSI_MAX_TOKENS)
    pairs = np.repeat(targets, _LSI_WINDOW), contexts.ravel()
    before = sparse.csr_array((np.ones(contexts.size, np.float32), pairs), shape=(size, size))
    counts = sparse.hstack([before, before.T]).tocoo()
    totals, neighbours = counts.sum(1), counts.sum(0) ** _LSI_SMOOTHING
    ratios = counts.data / totals[counts.row] / (neighbours / neighbours.sum())[counts.col]
    counts.data = np.log(np.maximum(ratios, 1))
    vectors, singular_values, _ = randomized_svd(counts.tocsr(), width, random_state=0)
    words = np.flatnonzero(totals)
    values = vectors[words] * np.sqrt(singular_values)
    values /= np.maximum(np.sqrt(np.mean(values**2, axis=1, keepdims=True)), 1e-12)
    return InitialFeatures(words, (values * _LSI_ROOT_MEAN_SQUARE).astype(np.float32))


def escaped(word: str) -> str:
    """Escape what readers would split a word at or drop from it, and whatever looks like an escape."""
    return _UNWRITABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", word)


def read_vectors(place: Folder, vocabulary: Vocabulary, width: int) -> InitialFeatures:
    """Give each word the first vector with its spelling, or else the first that differs only in case."""
    unit, entries = _entries(place, width)
    spellings, ids = vocabulary.words.to_pylist(), defaultdict(list)
    for index, word in enumerate(spellings):
        ids[word.lower()].append(index)
    values, matches = np.zeros((len(spellings), width), np.float32), np.zeros(len(spellings), np.int8)
    undecoded = 0
    for number, written, numbers in entries:
        undecoded += not is_clean(written)
        word = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), written) if "\\" in written else written
        for index in ids.get(word.lower(), ()):
            if (match := _SAME_CASE if word == spellings[index] else _OTHER_CASE) > matches[index]:
                matches[index], values[index] = match, _vector(numbers, f"{place}, {unit} {number}, {word!r}")
    if not matches[len(SPECIAL_WORDS) :].any():
        raise UserError(
            f"{place} has no word of the vocabulary; give vectors for this language and tokenizer"
        )
    if undecoded:  # word2vec cuts a long word even within a character, so a few of these are usual.
        log.warning("%s of the words in %s are not UTF-8, and are left out", f"{undecoded:,}", place)
    return InitialFeatures(np.flatnonzero(matches), values[matches > 0])


def _entries(place: Folder, width: int) -> tuple[str, _Entries]:
    """Return what the entries' numbers count, and the entries."""
    if not (entry := place.entry()) or entry.is_folder:
        raise UserError(
            f"{place} is not a file; set train.init_features to lsi, or to a file of word vectors"
        )
    reading = whole_file(entry)
    first, _, rest = reading.first_bytes().partition(b"\n")
    header = _HEADER.fullmatch(first.decode("latin-1").removesuffix("\r"))
    if header and not _is_text(rest):
        _check_width(place, int(header[2]), width)
        return "vector", _binary_entries(reading, len(first) + 1, int(header[1]), width)
    if not header and not _is_text(first + rest):
        raise UserError(
            f"{place} is neither UTF-8 text nor in word2vec's binary format; "
            "unzip it, or give the .vec file of a fastText model, or save it in word2vec's format"
        )
    return "line", _text_entries(reading, width)


def _is_text(start: bytes) -> bool:
    """Tell word2vec's formats apart by what follows their header. Lines of text end in numbers."""
    lines = list(filter(None, map(bytes.rstrip, start.splitlines())))
    numeric = sum(bool(_NUMERIC_END.search(line)) for line in lines)
    return 2 * numeric > len(lines) or bool(_PLAIN_ASCII.fullmatch(start))


def _text_entries(reading: Reading, width: int) -> _Entries:
    place, lines, count = reading.span.file.place, _lines(reading), 0
    if not (first := next(lines, None)):
        raise UserError(f"{place} is empty; give a file of word vectors")
    header = _HEADER.fullmatch(first[1])
    if header or not _split(first[1], width):
        fields = first[1].split(" ")[1:]
        _check_width(place, int(header[2]) if header else sum(map(bool, map(_NUMBER.match, fields))), width)
    for number, line in lines if header else itertools.chain([first], lines):
        if not (found := _split(line, width)):
            reading.refuse(number, f"{line[:40]!r} is not a word and {width} numbers; mend it")
        count += 1
        yield number, *found
    if header and count < int(header[1]):
        raise _miscounted(place, int(header[1]), f"{count:,}")


def _lines(reading: Reading) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with single spaces between their fields."""
    for first, block in blocks(reading):
        for number, line in enumerate(_GAPS.sub(" ", block).split("\n"), first):
            if line := line.rstrip(" "):
                yield number, line


def _split(line: str, width: int) -> tuple[str, list[str]] | None:
    """Return a line's word, which may be blank or hold spaces as GloVe's do, and its `width` numbers."""
    word, *numbers = line.rsplit(" ", width)
    word = word.lstrip(" ")
    if len(numbers) < width or ((extra := word.split(" ")[1:]) and all(map(_NUMBER.fullmatch, extra))):
        return None
    return word, numbers


def _binary_entries(reading: Reading, header_bytes: int, count: int, width: int) -> _Entries:
    """An entry is a word, a space and little-endian float32s. Some programs put a line feed after it."""
    place, held, at, size = reading.span.file.place, b"", 0, 4 * width
    with reading.explain_damage(lambda: 2), reading.span.bytes() as stream:
        stream.read(header_bytes)
        for number in range(1, count + 1):
            if len(held) - at < _READ_BYTES + size:
                held, at = held[at:] + stream.read(4 * (_READ_BYTES + size)), 0
            space = held.find(b" ", at, at + _READ_BYTES)
            if space < 0 or len(held) <= space + size:
                raise _miscounted(place, count, f"{number - 1:,}")
            word, at = held[at:space].removeprefix(b"\n"), space + 1 + size
            yield number, word.decode(errors="distlm.mark"), held[space + 1 : at]
        if (held[at:] + stream.read(_READ_BYTES)).strip():
            raise _miscounted(place, count, "more bytes than they take")


def _check_width(place: Folder, found: int, width: int) -> None:
    if found != width:
        cure = f"set model.features={found}" if found else "give lines of a word and its numbers"
        raise UserError(f"{place} has vectors of {found} numbers, and the model {width}; {cure}")


def _miscounted(place: Folder, declared: int, found: str) -> UserError:
    return UserError(f"{place} declares {declared:,} vectors and has {found}; mend line 1, or copy it again")


def _vector(numbers: list[str] | bytes, where: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            vector = (
                np.frombuffer(numbers, "<f4") if isinstance(numbers, bytes) else np.array(numbers, np.float32)
            )
    except ValueError as error:
        raise UserError(f"{where}: {str(error)[:80]}; mend it") from error
    if not np.isfinite(vector).all():
        raise UserError(f"{where}: a number is not finite; mend it")
    return vector
