"""A state carries a decoder's context from one word to the next, as KenLM's does."""

from collections.abc import Sequence
from functools import total_ordering
from typing import NamedTuple

from distlm.data.vocabulary import END, UNKNOWN
from distlm.errors import UserError
from distlm.memo import Memo
from distlm.scoring.predictors import Context
from distlm.scoring.scorer import LN_10, Scorer

_MOST_SPELLINGS = 2**18


@total_ordering
class State:
    """Two states are equal if every continuation scores alike after both. A new state has no context."""

    __slots__ = "_context", "_model"

    def __init__(self) -> None:
        self._context: Context = None
        self._model = ""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self._context == other._context

    def __lt__(self, other: "State") -> bool:
        return repr(self._context) < repr(other._context) if isinstance(other, State) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._context)


class FullScore(NamedTuple):
    log_prob: float
    ngram_length: int
    oov: bool


class WordScorer:
    """This scores a decoder's words. A word that the tokenizer splits gets the sum over its tokens."""

    def __init__(self, scorer: Scorer, version: str, share_unknown: bool = True) -> None:
        """`version` marks this model's states, because those of another would lead outside its arrays."""
        if scorer.infer_unknown:
            raise UserError("states cannot hold inferred words; load the model without infer_unknown")
        self._predictor, self._vocabulary, self._version = scorer.predictor, scorer.model.vocabulary, version
        self._step, self._share = self._predictor.step, scorer.unknown_log10_share * share_unknown
        self.order = scorer.model.order
        self._ids = Memo[str | bytes, tuple[int, ...]](self._ids_of, _MOST_SPELLINGS)
        self._first_ids = self._ids
        if self._vocabulary.tokenizer.definition:  # Subwords depend on whether a space comes before the word.
            self._ids = Memo(lambda word: self._ids_of(word, after_space=True), _MOST_SPELLINGS)

    def write(self, state: State, is_marked: bool) -> None:
        _require_ours(state)
        state._context, state._model = self._predictor.start if is_marked else None, self._version

    def __contains__(self, word: str) -> bool:
        return UNKNOWN not in self._ids[word]

    def score(self, before: State, word: str | bytes, after: State) -> float:
        """Do what `full_score` does, in half the time for a word of one token."""
        ids = self._ids[word]
        is_plain = type(before) is type(after) is State and before._model is self._version
        if not is_plain or len(ids) > 1 or self._first_ids is not self._ids:
            return self.full_score(before, word, after).log_prob
        found, _, after._context = self._step(before._context, ids[0])
        after._model = self._version
        return found / LN_10 + self._share if ids[0] == UNKNOWN else found / LN_10

    def full_score(self, before: State, word: str | bytes, after: State) -> FullScore:
        _require_ours(after)
        context, total = self._context_of(before), 0.0
        for token in (ids := self._ids_after(context, word)):
            found, length, context = self._step(context, token)
            total += found
        after._context, after._model = context, self._version
        return FullScore(total / LN_10 + ids.count(UNKNOWN) * self._share, length, UNKNOWN in ids)

    def scores(
        self, states: Sequence[State], words: Sequence[str | bytes]
    ) -> tuple[list[float], list[State]]:
        contexts = list(map(self._context_of, states))
        ids = list(map(self._ids_after, contexts, words))
        totals = [tokens.count(UNKNOWN) * self._share for tokens in ids]
        for place in range(max(map(len, ids), default=0)):
            rows = [row for row, tokens in enumerate(ids) if len(tokens) > place]
            steps = self._predictor.steps([contexts[row] for row in rows], [ids[row][place] for row in rows])
            for row, (found, _, context) in zip(rows, steps, strict=True):
                totals[row], contexts[row] = totals[row] + found / LN_10, context
        after = [State() for _ in contexts]
        for state, context in zip(after, contexts, strict=True):
            state._context, state._model = context, self._version
        return totals, after

    def _context_of(self, state: State) -> Context:
        _require_ours(state)
        if state._model != self._version and state._context is not None:
            raise UserError("this state comes from another model; start from BeginSentenceWrite")
        return state._context

    def _ids_after(self, context: Context, word: str | bytes) -> tuple[int, ...]:
        is_first = context is not None and context == self._predictor.start
        return (self._first_ids if is_first else self._ids)[word]

    def _ids_of(self, word: str | bytes, after_space: bool = False) -> tuple[int, ...]:
        if not isinstance(word, str | bytes):
            raise TypeError(f"a word is a str or bytes, not {type(word).__name__}")
        word, vocabulary = word.decode() if isinstance(word, bytes) else word, self._vocabulary
        if word == "</s>":
            return (END,)
        if not vocabulary.tokenizer.definition and word in vocabulary.ids:
            return (vocabulary.ids[word],)
        if len(word.split()) != 1:
            return (UNKNOWN,)
        tokens = (vocabulary.tokenizer.split_word if after_space else vocabulary.tokenizer.split)(word)
        return tuple(map(vocabulary.id_of, tokens)) or (UNKNOWN,)


def _require_ours(state: object) -> None:
    if not isinstance(state, State):
        kind = f"{type(state).__module__}.{type(state).__name__}"
        raise TypeError(f"a state is a distlm.State, not {kind}; for pyctcdecode, use model.for_pyctcdecode")
