"""Build pyctcdecode's decoder around a distlm model. Its own adapter works only with KenLM's states."""

import logging
import math
from collections.abc import Collection
from typing import Any

from pyctcdecode import Alphabet, BeamSearchDecoderCTC, LanguageModel

from distlm.errors import UserError
from distlm.scoring.states import State, WordScorer

_MOST_UNSPELLABLE = 0.2

log = logging.getLogger(__name__)


class _LanguageModel(LanguageModel):
    """With these two methods replaced, pyctcdecode asks its model only for `order` and `in`."""

    def __init__(self, word_scorer: WordScorer, unigrams: Collection[str] | None, **weights: Any) -> None:
        super().__init__(word_scorer, unigrams, **weights)
        self._word_scorer = word_scorer

    def get_start_state(self) -> State:
        self._word_scorer.write(state := State(), self.score_boundary)
        return state

    def score(self, prev_state: State, word: str, is_last_word: bool = False) -> tuple[float, State]:
        found = self._word_scorer.score(prev_state, word, after := State())
        if word not in (self._unigram_set or self._word_scorer):
            found += self.unk_score_offset
        if is_last_word and self.score_boundary:
            found += self._word_scorer.score(after, "</s>", State())
        return self.alpha * found * math.log(10) + self.beta, after


class _Decoder(BeamSearchDecoderCTC):
    def save_to_dir(self, filepath: str) -> None:
        raise UserError("pyctcdecode can save only KenLM's models; build the decoder again from distlm.load")


def _check_spelling(labels: list[str], unigrams: Collection[str]) -> None:
    """Warn if the labels cannot spell many of the words.

    pyctcdecode's own check counts distinct characters, so a few numbers and punctuation marks set it off.
    """
    letters = set("".join(labels))
    missed = [word for word in unigrams if not letters.issuperset(word)]
    if (share := len(missed) / len(unigrams)) > _MOST_UNSPELLABLE:
        log.warning(
            "the labels cannot spell %d%% of the words, such as %r; train on text that is written as the "
            "decoder writes it, which may need tokenizer.lowercase=true",
            100 * share,
            next((word for word in missed if word.isalpha()), missed[0]),
        )


def decoder(
    word_scorer: WordScorer, labels: list[str], unigrams: Collection[str] | None, **weights: Any
) -> Any:
    alphabet = Alphabet.build_alphabet(labels)
    if unigrams:
        _check_spelling(alphabet.labels, unigrams)
    return _Decoder(alphabet, _LanguageModel(word_scorer, unigrams, **weights))
