"""Build pyctcdecode's decoder around a distlm model. Its own adapter works only with KenLM's states."""

import logging
import math
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable
from typing import Any

from pyctcdecode import Alphabet, BeamSearchDecoderCTC, LanguageModel
from pyctcdecode.constants import AVG_TOKEN_LEN

from distlm.data.tokenizers import ARPA
from distlm.data.tokens import MARKS
from distlm.data.vocabulary import UNKNOWN, Vocabulary
from distlm.data.words import UNSPACED
from distlm.errors import UserError
from distlm.memo import Memo
from distlm.scoring.states import State, WordScorer

_MOST_UNSPELLABLE = 0.2
_MOST_LETTERS = 0.7
_MOST_CHARACTERS = 2**21
_MOST_MERGED = 6  # Further letters may join so many of a word's last tokens into one.

log = logging.getLogger(__name__)


class _LanguageModel(LanguageModel):
    """With these two methods replaced, pyctcdecode asks its model only for `order` and `in`."""

    def __init__(self, word_scorer: WordScorer, unigrams: Collection[str] | None, **weights: Any) -> None:
        self._word_scorer = self._kenlm_model = word_scorer
        if unigrams is None:  # pyctcdecode would warn that it has no list.
            self.__dict__.update(weights)
        else:
            super().__init__(word_scorer, unigrams, **weights)

    def get_start_state(self) -> State:
        self._word_scorer.write(state := State(), self.score_boundary)
        return state

    def score(self, prev_state: State, word: str, is_last_word: bool = False) -> tuple[float, State]:
        found, after = 0.0, prev_state
        for part in self._parts(word):
            found += self._word_scorer.score(after, part, after := State())
        unknown, words = self._counts(word)
        found += self.unk_score_offset * unknown
        if is_last_word and self.score_boundary:
            found += self._word_scorer.score(after, "</s>", State())
        return self.alpha * found * math.log(10) + self.beta * words, after

    def _parts(self, word: str) -> Iterable[str]:
        return [word]

    def _counts(self, word: str) -> tuple[int, int]:
        """Say how often a word gets the penalty for being unknown, and how often the bonus."""
        return word not in (self._unigram_set or self._word_scorer), 1


class _TokenisedModel(_LanguageModel):
    """Without a list from the user, words and their beginnings are judged as the tokenizer reads them.

    A decoder's word may be many tokens, such as `mother-in-law` or a sentence of Chinese.
    """

    def __init__(
        self, word_scorer: WordScorer, vocabulary: Vocabulary, by_letter: bool, **weights: Any
    ) -> None:
        super().__init__(word_scorer, None, **weights)
        self._vocabulary, self._words = vocabulary, sorted(vocabulary.ids.keys() - MARKS)
        self._split = Memo(self._tokens_of, _MOST_CHARACTERS, len).__getitem__
        self._by_letter = by_letter

    def _parts(self, word: str) -> Iterable[str]:
        return word if self._by_letter and word else [word]

    def _tokens_of(self, word: str) -> list[str]:
        return [token for part in self._parts(word) for token in self._vocabulary.tokenizer.split_word(part)]

    def _counts(self, word: str) -> tuple[int, int]:
        if word in self._vocabulary.ids and not self._vocabulary.tokenizer.definition:
            return word not in self._word_scorer, 1
        tokens = self._split(word) or ["<unk>"]
        words = sum(any(map(str.isalnum, token)) for token in tokens)  # A bonus for marks would insert them.
        return sum(self._vocabulary.id_of(token) == UNKNOWN for token in tokens), max(words, 1)

    def score_partial_token(self, partial_token: str) -> float:
        """Score the tokens that can no longer change, without their context, so that beams compare fairly."""
        tokens = self._split(partial_token)
        if self._can_grow("".join(tokens)) or (len(tokens) == 1 and partial_token in self._word_scorer):
            return 0.0
        if len(tokens) < 2:  # This is pyctcdecode's own rule.
            return float(self.unk_score_offset * max(len(partial_token) / AVG_TOKEN_LEN, 1))
        places = range(max(len(tokens) - _MOST_MERGED, 1), len(tokens))
        fixed = tokens[: next((at for at in places if self._can_grow("".join(tokens[at:]))), None)]
        text = self._vocabulary.tokenizer.joined(fixed).replace(" ", "")
        return self.score(State(), text)[0] if text else 0.0

    def _can_grow(self, text: str) -> bool:
        """Say whether a longer token that the model knows begins with this text."""
        at = bisect_right(self._words, text)
        return at < len(self._words) and self._words[at].startswith(text)


class _Decoder(BeamSearchDecoderCTC):
    def save_to_dir(self, filepath: str) -> None:
        raise UserError("pyctcdecode can save only KenLM's models; build the decoder again from distlm.load")


def _check_spelling(labels: list[str], unigrams: Collection[str]) -> None:
    """Warn if the labels cannot spell many of the words.

    pyctcdecode's own check counts distinct characters, so a few numbers and punctuation marks set it off.
    """
    letters = set("".join(labels))
    missed = [word for word in unigrams if not letters.issuperset(word)]
    if (share := len(missed) / max(len(unigrams), 1)) > _MOST_UNSPELLABLE:
        log.warning(
            "the labels cannot spell %d%% of the words, such as %r; train on text that is written as the "
            "decoder writes it, which may need tokenizer.lowercase=true",
            100 * share,
            next((word for word in missed if word.isalpha()), missed[0]),
        )


def decoder(
    word_scorer: WordScorer,
    vocabulary: Vocabulary,
    labels: list[str],
    unigrams: Collection[str] | None,
    **weights: Any,
) -> Any:
    alphabet, tokenizer = Alphabet.build_alphabet(labels), vocabulary.tokenizer
    if unigrams is not None:
        _check_spelling(alphabet.labels, unigrams)
        return _Decoder(alphabet, _LanguageModel(word_scorer, unigrams, **weights))
    if not tokenizer.definition:
        spelt = [tokenizer.joined(tokenizer.split(label)) for label in alphabet.labels]
        _check_spelling(spelt, vocabulary.words[UNKNOWN + 1 :].to_pylist())
    # A model of Chinese from another toolkit has spaces between its characters, which a decoder never writes.
    letters = [word for word in vocabulary.ids if len(word) == 1 and re.match(f"[{UNSPACED}]", word)]
    by_letter = tokenizer.name in ("whitespace", ARPA) and len(letters) > _MOST_LETTERS * len(vocabulary)
    return _Decoder(alphabet, _TokenisedModel(word_scorer, vocabulary, by_letter, **weights))
