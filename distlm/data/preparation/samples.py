"""Keep the first records of each kind of file, so that `prepare` can show how it read them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import ReadingConfig
from distlm.data.readers.spans import JOINED, Span
from distlm.data.tokens import as_records
from distlm.data.vocabulary import Vocabulary, ids_of
from distlm.data.words import is_split_again

_RECORDS, _CHARACTERS = 300, 1000
_SHOWN_RECORDS, _SHOWN_CHARACTERS = 3, 200
_MOST_KINDS = 16
_LONG_LINE_BYTES = 2**17

# These are the scripts from Thai to Burmese, and Khmer, the kana and the Han characters.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_UNSPACED_LETTERS = 5  # Words in those scripts are shorter than this on average, once they are spaced.


class Sample(NamedTuple):
    """A sample stands for a piece's files of one kind. `file` is the first of them."""

    kind: str
    file: str
    shown: list[str]
    format: str
    has_long_lines: bool
    token_hints: list[str]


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


class Sampler:
    """Files are of one kind if they have the same format and the same suffixes, apart from numbers."""

    def __init__(self) -> None:
        self._kinds: dict[str, _Kept] = {}

    def add(self, span: Span, records: pa.Array) -> None:
        kind = span.format + re.sub(r"^[^.]*|\d", "", span.file.place.name)
        if kind not in self._kinds and len(self._kinds) == _MOST_KINDS:
            return
        kept = self._kinds.setdefault(kind, _Kept(span))
        if len(taken := records[: _RECORDS - len(kept.records)]):
            kept.records += pc.utf8_slice_codeunits(taken, 0, _CHARACTERS).to_pylist()
            kept.size += taken.nbytes

    def samples(self, config: ReadingConfig, tokenizer: str) -> list[Sample]:
        found = []
        for kind, kept in self._kinds.items():
            shown = [each[:_SHOWN_CHARACTERS] for each in kept.records if each.strip()][:_SHOWN_RECORDS]
            is_by_line = kept.span.format == "text" and config.format == "auto" and not config.joins_lines
            is_long = is_by_line and not config.wrap and kept.size > _LONG_LINE_BYTES * len(kept.records)
            token_hints = list(_token_hints(kept.records, tokenizer))
            found.append(
                Sample(kind, str(kept.span.file.place), shown, kept.span.format, is_long, token_hints)
            )
        return found


def as_read(config: ReadingConfig, samples: list[Sample]) -> ReadingConfig:
    """Return the settings with `record=paragraph` if all the plain text was found to be hard-wrapped."""
    formats = {sample.format for sample in samples}
    return replace(config, record="paragraph") if JOINED in formats and "text" not in formats else config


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


def _token_hints(records: list[str], tokenizer: str) -> Iterator[str]:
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
