"""Keep the first records of each kind of file, to show how `prepare` read them and what seems amiss."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import ReadingConfig
from distlm.data.readers.spans import JOINED, USUAL_WRAP, Span
from distlm.data.tokens import as_records
from distlm.data.vocabulary import Vocabulary, ids_of
from distlm.data.words import UNSPACED, is_split_again

_RECORDS, _CHARACTERS = 300, 1000
_SHOWN_RECORDS, _SHOWN_CHARACTERS = 3, 200
_MOST_KINDS = 16
_LONG_LINE_BYTES = 2**17

_UNSPACED = re.compile(f"[{UNSPACED}]")
_UNSPACED_LETTERS = 5  # Words in those scripts are shorter than this on average, once they are spaced.

_FOUND_FORMS = {
    JOINED: "is hard-wrapped, so each paragraph is a record; record=line would keep its lines apart",
    "kaldi": "is read as Kaldi's text, without the id that starts each line",
}
_LONG_LINES = f"has very long lines, each of which falls in one split; cut them up with wrap={USUAL_WRAP}"
_SPLIT_AGAIN = (
    "looks already tokenized, and some of its tokens were split again; keep them with tokenizer=whitespace"
)
_WITHOUT_SPACES = (
    "is in a script without spaces, so its tokens are not words; "
    "split it into subwords with tokenizer=hf tokenizer.path=TOKENIZER"
)

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """A sample stands for a piece's files of one kind. `file` is the first of them."""

    kind: str
    file: str
    shown: list[str]
    format: str
    size: int
    hints: list[str]
    """Each says what seems amiss, and the cure, after the file's name. A hint never changes the data."""


class Preview(NamedTuple):
    """This is the start of a record, as it was read and as the vocabulary's words."""

    file: str
    text: str
    tokens: list[str]


@dataclass
class _Kept:
    span: Span
    records: list[str] = field(default_factory=list)
    size: int = 0
    total_size: int = 0


class Sampler:
    """Files are of one kind if they have the same format and the same suffixes, apart from numbers."""

    def __init__(self) -> None:
        self._kinds: dict[str, _Kept] = {}

    def add(self, span: Span, records: pa.Array) -> None:
        kind = span.format + re.sub(r"^[^.]*|\d", "", span.file.place.name)
        if kind not in self._kinds and len(self._kinds) == _MOST_KINDS:
            return
        kept = self._kinds.setdefault(kind, _Kept(span))
        kept.total_size += records.nbytes
        if len(taken := records[: _RECORDS - len(kept.records)]):
            kept.records += pc.utf8_slice_codeunits(taken, 0, _CHARACTERS).to_pylist()
            kept.size += taken.nbytes

    def samples(self, config: ReadingConfig, tokenizer: str) -> Iterator[Sample]:
        for kind, kept in self._kinds.items():
            shown = [record[:_SHOWN_CHARACTERS] for record in kept.records if record.strip()]
            hints, file = list(_hints(kept, config, tokenizer)), str(kept.span.file.place)
            yield Sample(kind, file, shown[:_SHOWN_RECORDS], kept.span.format, kept.total_size, hints)


def _hints(kept: _Kept, config: ReadingConfig, tokenizer: str) -> Iterator[str]:
    is_by_line = kept.span.format == "text" and config.format == "auto" and not config.joins_lines
    if is_by_line and not config.wrap and kept.size > _LONG_LINE_BYTES * len(kept.records):
        yield _LONG_LINES
    if tokenizer == "words" and is_split_again(as_records(kept.records)):
        yield _SPLIT_AGAIN
    text = " ".join(kept.records)
    if tokenizer != "hf" and len(_UNSPACED.findall(text)) > _UNSPACED_LETTERS * len(text.split()):
        yield _WITHOUT_SPACES


def report_samples(samples: list[Sample], may_change_tokenizer: bool) -> None:
    """Say which forms were found and give each hint, with the first file that it is true of."""
    for form, how in _FOUND_FORMS.items():
        if files := [sample.file for sample in samples if sample.format == form]:
            log.info("%s %s", files[0], how)
    first_files: dict[str, str] = {}
    for sample in samples:
        for hint in sample.hints:
            if may_change_tokenizer or hint == _LONG_LINES:
                first_files.setdefault(hint, sample.file)
    for hint, file in first_files.items():
        log.warning("%s %s", file, hint)
    if first_files:
        log.info("to prepare the text again, delete the data or choose a new --out")


def as_read(config: ReadingConfig, samples: list[Sample]) -> ReadingConfig:
    """Return the settings with `record=paragraph` if most of the plain text was found to be hard-wrapped."""
    joined, by_line = (sum(each.size for each in samples if each.format == form) for form in (JOINED, "text"))
    return replace(config, record="paragraph") if joined > by_line else config


def previews(samples: list[Sample], vocabulary: Vocabulary) -> list[Preview]:
    """Return the first few records, taking them from different kinds of file as far as possible."""
    firsts: dict[str, Sample] = {}
    for sample in samples:
        if sample.shown:
            firsts.setdefault(sample.kind, sample)
    chosen, found = list(firsts.values())[:_SHOWN_RECORDS], []
    for sample in chosen:
        for text in sample.shown[: _SHOWN_RECORDS // len(chosen)]:
            # `ids_in` would put the whole vocabulary, perhaps millions of words, in a dictionary.
            tokens = vocabulary.tokenizer(as_records([text]))
            ids = ids_of(tokens.words, vocabulary.words).take(tokens.indices)
            found.append(Preview(sample.file, text, vocabulary.words.take(ids).to_pylist()))
    return found
