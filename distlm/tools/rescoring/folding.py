"""Notice when n-best lists differ from a model's text in case or punctuation, and fold them to match it."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distlm.data.tokenizers import ARPA
from distlm.data.tokens import MARKS
from distlm.data.vocabulary import SPECIAL_WORDS, Vocabulary

_COMMONEST = 5000  # This many of a model's words are enough to show how its text is written.
_RAREST_MARK = 1e-4  # A punctuation mark with a smaller share of the model's text is dropped.
_PIECE, _FEWEST_PIECES = re.compile(r"^(▁|Ġ|##\w|\|$|<space>$)|(@@|</w>)$|￭"), 0.02
_FEWEST_SIGNS = 5  # Fewer tokens than this could be present or absent by chance.

log = logging.getLogger(__name__)


class Folding(NamedTuple):
    case: bool = False
    punctuation: bool = False


class Style(NamedTuple):
    """These are the shares of a text's tokens that have capitals, lower case, and final punctuation."""

    capitals: float
    lower_case: float
    punctuation: float

    @classmethod
    def of(cls, counts: Mapping[str, int]) -> "Style":
        signs = np.zeros(3)
        for token, count in counts.items():
            is_long = len(token) > 1  # Text in lower case may have `I`, or `N` for a number.
            is_marked = bool(token) and unicodedata.category(token[-1]) == "Po"
            signs += count * np.array([is_long and token != token.lower(), token != token.upper(), is_marked])
        return cls(*signs / max(sum(counts.values()), 1))

    def differences(self, other: "Style", tokens: int) -> list[str]:
        """Name what is common in one style and at least five times rarer in the other."""
        return [
            name
            for name, ours, theirs in zip(self._fields, self, other, strict=True)
            if max(ours, theirs) >= max(0.04, 5 * min(ours, theirs), _FEWEST_SIGNS / max(tokens, 1))
        ]


def folded(texts: Sequence[str], vocabulary: Vocabulary, folding: Folding) -> Sequence[str]:
    """Rewrite texts as the model's training text would have had them."""
    if not any(folding):
        return texts
    counts = _commonest(vocabulary, vocabulary.counts, len(vocabulary))
    spellings = {word.lower(): word for word in (*sorted(counts, key=counts.__getitem__), *MARKS)}
    style, split = _style_of(vocabulary), _splitter(texts)
    usual_case = str.upper if style.capitals > style.lower_case else str.lower
    fewest = _RAREST_MARK * counts.total()

    def is_kept(piece: str) -> bool:
        return not all(map(_is_mark, piece)) or counts[piece] > fewest

    @cache
    def fold(word: str) -> str:
        pieces = [word] if word.lower() in spellings else split(word)
        if folding.case:
            pieces = [spellings.get(each.lower(), usual_case(each)) for each in pieces]
        return " ".join(filter(is_kept, pieces)) if folding.punctuation else "".join(pieces)

    words_of = re.compile(r"\S+", re.ASCII if vocabulary.tokenizer.name == ARPA else 0).findall
    return [" ".join(filter(None, map(fold, words_of(text)))) for text in texts]


def is_of_pieces(vocabulary: Vocabulary) -> bool:
    """Say whether a model was trained on text that another tool had cut into marked subwords."""
    counts = _commonest(vocabulary, vocabulary.counts)
    marked = sum(count for token, count in counts.items() if _PIECE.search(token))
    return not vocabulary.tokenizer.definition and marked > _FEWEST_PIECES * counts.total()


def warn_of_model_mismatch(texts: pa.Array, vocabulary: Vocabulary, folding: Folding) -> None:
    """Compare the lists' tokens with the model's, so that what its tokenizer folds is no mismatch."""
    counts = np.bincount(vocabulary.ids_and_lengths(texts)[0], minlength=len(vocabulary))
    unknown = Counter(vocabulary.unknown_words(texts))
    ours, theirs = Style.of(_commonest(vocabulary, counts) + unknown), _style_of(vocabulary)
    tokens, split = int(counts.sum()), _splitter(unknown)
    differences = ours.differences(theirs, tokens)

    def shares(name: str) -> str:
        return (
            f"{getattr(ours, name):.0%} of the lists' tokens have {name.replace('_', ' ')}, "
            f"but {getattr(theirs, name):.0%} of the model's"
        )

    if not folding.case and (cases := [name for name in ("lower_case", "capitals") if name in differences]):
        log.warning("%s; try --fold-case", shares(cases[0]))
    joined = sum(count for token, count in unknown.items() if len(split(token)) > 1 or _is_mark(token[0]))
    if "punctuation" in differences and ours.punctuation < theirs.punctuation:
        log.warning("%s; a model of text without punctuation suits these lists better", shares("punctuation"))
    elif "punctuation" in differences and not folding.punctuation:
        log.warning("%s; try --fold-punctuation", shares("punctuation"))
    elif joined >= max(_FEWEST_SIGNS, 0.02 * tokens) and not folding.punctuation:
        share = f"{joined / tokens:.0%}"
        log.warning("%s of the lists' tokens are unknown and hold punctuation; try --fold-punctuation", share)


def warn_of_reference_mismatch(texts: Sequence[str], references: Sequence[str]) -> None:
    ours, theirs = (Counter(" ".join(each).split()) for each in (texts, references))
    if "punctuation" in Style.of(ours).differences(Style.of(theirs), theirs.total()):
        log.warning(
            "the lists and the references differ in their use of punctuation, which counts as word errors; "
            "write both in the same way"
        )


def _style_of(vocabulary: Vocabulary) -> Style:
    return Style.of(_commonest(vocabulary, vocabulary.counts))


def _commonest(vocabulary: Vocabulary, counts: np.ndarray, most: int = _COMMONEST) -> Counter[str]:
    """Count the commonest tokens as plain text, because a subword's spelling may hold a sign for a space."""
    found, first = Counter[str](), len(SPECIAL_WORDS)
    ids = first + np.argsort(-counts[first:], kind="stable")[:most]
    for word, count in zip(vocabulary.words.take(ids).to_pylist(), counts[ids].tolist(), strict=True):
        found[vocabulary.tokenizer.joined([word]).strip()] += count
    return found


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] in "PS"


def _splitter(texts: Iterable[str]) -> Callable[[str], list[str]]:
    """Return a function that cuts a word at its punctuation, except within `don't`, `3.5` or `1,000`."""
    marks = re.escape("".join(filter(_is_mark, set("".join(texts)) | {"."})))
    piece = rf"(?:[^{marks}]|(?<=\w)['\u2019](?=\w)|(?<=\d)[.,](?=\d))+|."
    return re.compile(piece).findall
