"""A predictor scores text as a decoder does: a word at a time, after a context that it has returned before.

A context is a hashable value that holds all that the model reads of the earlier words. None stands for no
earlier word at all. Probabilities are in nats, and contexts never cross records.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distlm.data.examples import CHUNK_EXAMPLES, Examples, chunks_of_records
from distlm.data.vocabulary import END, UNKNOWN
from distlm.memo import Memo
from distlm.ngram.backoff import Backoff, Reader
from distlm.ngram.model import Groups, NgramModel
from distlm.scoring.mixture import Mixture
from distlm.scoring.models import StorableModel

if TYPE_CHECKING:
    from distlm.model.inference import NeuralModel

Context = Any
Step = tuple[float, int, Context]
"""A step is a word's log probability, the number of words that it rests on, and the next context."""

_MOST_STEPS, _MOST_STATES, _MOST_CACHED = 2**16, 2**14, 2**17
_MOST_TABULATED = 2**17  # A longer record goes in chunks, to bound the memory.


def predictor_of(model: StorableModel) -> "Predictor":
    if isinstance(model, Mixture):
        return _MixturePredictor(model)
    if isinstance(model, NgramModel) and isinstance(model.ngrams, Backoff):
        reader = Reader(model.ngrams)
        if model.groups:
            return _GroupPredictor(model, reader, model.groups)
        return _BackoffPredictor(model, reader)
    return _NetworkPredictor(model) if hasattr(model, "normalised_states") else _WindowPredictor(model)


def chunks_alone(model: StorableModel, ids: np.ndarray, is_marked: bool, size: int) -> Iterator[Examples]:
    """Yield examples that see nothing of other records, whatever the model's own convention is."""
    start = len(model.vocabulary)
    for examples in chunks_of_records(ids, start, model.reach._replace(crosses=False), size):
        if not is_marked:
            examples.contexts[examples.contexts == start] = END
        yield examples


class Predictor:
    start: Context
    """This is the context at the start of a record."""

    def __init__(self, model: StorableModel) -> None:
        self._model = model

    def step(self, context: Context, word: int) -> Step:
        raise NotImplementedError

    def steps(self, contexts: Sequence[Context], words: Sequence[int]) -> list[Step]:
        """Take many independent steps, which a network does faster together."""
        return list(map(self.step, contexts, words))

    def of_records(self, ids: np.ndarray, is_marked: bool, together: int = CHUNK_EXAMPLES) -> np.ndarray:
        """Return the log probabilities of records with end marks, each perhaps after a start mark."""
        chunks = chunks_alone(self._model, ids, is_marked, together)
        return np.concatenate([np.empty(0), *map(self._model.log_probs, chunks)])

    def of_record(self, ids: np.ndarray, is_marked: bool) -> np.ndarray:
        return self.of_records(ids, is_marked)

    def distribution(self, ids: np.ndarray, is_marked: bool) -> np.ndarray:
        """Return every word's log probability after the start of a record."""
        (examples,) = chunks_alone(self._model, np.append(ids, END), is_marked, len(ids) + 1)
        return self._model.log_probs(examples.with_every_target(-1, len(self._model.vocabulary)))


class _BackoffPredictor(Predictor):
    """This hands out a reader's own methods, because a call in between would cost a tenth of the time."""

    def __init__(self, model: NgramModel, reader: Reader) -> None:
        super().__init__(model)
        self.start, self._reader = reader.start, reader
        self.step, self.of_record = reader.step, reader.of_records  # type: ignore[method-assign]

    def of_records(self, ids: np.ndarray, is_marked: bool, together: int = CHUNK_EXAMPLES) -> np.ndarray:
        return self._reader.of_records(ids, is_marked)


class _GroupPredictor(Predictor):
    """This serves a back-off model of classes, or an ARPA model that was mapped to another vocabulary."""

    def __init__(self, model: NgramModel, reader: Reader, groups: Groups) -> None:
        super().__init__(model)
        self.start, self._reader, self._groups = reader.start, reader, groups

    def step(self, context: Context, word: int) -> Step:
        found, length, after = self._reader.step(context, group := int(self._groups.ids[word]))
        if self._reader.is_pooled and group == UNKNOWN and context:
            found = self._reader.pooled(context)
        return found + float(self._groups.log_shares[word]), length, after

    def of_records(self, ids: np.ndarray, is_marked: bool, together: int = CHUNK_EXAMPLES) -> np.ndarray:
        if self._reader.is_pooled:
            return super().of_records(ids, is_marked, together)
        return self._reader.of_records(self._groups.ids[ids], is_marked) + self._groups.log_shares[ids]


class _WindowPredictor(Predictor):
    """This serves any model that reads a fixed number of words. A context has them all, nearest first."""

    def __init__(self, model: StorableModel) -> None:
        super().__init__(model)
        self.start, self._blank = (len(model.vocabulary),) * (model.order - 1), (END,) * (model.order - 1)
        self._paddings = np.array([self._blank, self.start])
        self._known = Memo[tuple[Context, int], Step](lambda pair: self._computed([pair])[0], _MOST_STEPS)

    def step(self, context: Context, word: int) -> Step:
        return self._known[context, word]

    def steps(self, contexts: Sequence[Context], words: Sequence[int]) -> list[Step]:
        found = {pair: self._known.get(pair) for pair in zip(contexts, words, strict=True)}
        new = [pair for pair, step in found.items() if step is None]
        for start in range(0, len(new), _MOST_STATES):
            pairs = new[start : start + _MOST_STATES]
            found.update(zip(pairs, map(self._known.keep, pairs, self._computed(pairs)), strict=True))
        return [step for pair in zip(contexts, words, strict=True) if (step := found[pair])]

    def of_record(self, ids: np.ndarray, is_marked: bool) -> np.ndarray:
        if not 0 < len(ids) <= CHUNK_EXAMPLES:
            return self.of_records(ids, is_marked)
        text, length = np.concatenate([self._paddings[int(is_marked)], ids]), len(self.start)
        windows = np.ndarray((len(ids), length), np.int64, text, 8 * (length - 1), (8, -8))
        return self._model.log_probs(Examples(windows, ids))

    def _computed(self, pairs: list[tuple[Context, int]]) -> list[Step]:
        contexts, words = [context or self._blank for context, _ in pairs], [word for _, word in pairs]
        after = [
            (word, *each[:-1]) if word != END else None for each, word in zip(contexts, words, strict=True)
        ]
        return list(zip(*self._scored(contexts, np.array(words)), after, strict=True))

    def _scored(self, contexts: list[Context], words: np.ndarray) -> tuple[list[float], list[int]]:
        examples = Examples(np.array(contexts), words)
        return self._model.log_probs(examples).tolist(), self._model.matched(examples).tolist()


class _NetworkPredictor(_WindowPredictor):
    """This remembers each context's state and normaliser, so a further word after it costs one row."""

    _model: "NeuralModel"

    def __init__(self, model: StorableModel) -> None:
        super().__init__(model)
        self._states: dict[Context, tuple[np.ndarray, float, int]] = {}

    def of_records(self, ids: np.ndarray, is_marked: bool, together: int = CHUNK_EXAMPLES) -> np.ndarray:
        if self._model.tabulated and not self._model.reach.crosses and 0 < len(ids) <= _MOST_TABULATED:
            return self._model.tabulated.of_records(ids, self.start[0] if is_marked else END)
        return super().of_records(ids, is_marked, together)

    def distribution(self, ids: np.ndarray, is_marked: bool) -> np.ndarray:
        context = (*ids[::-1].tolist(), *(self.start if is_marked else self._blank))
        return self._model.every_log_prob(np.array(context[: len(self.start)]))

    def _scored(self, contexts: list[Context], words: np.ndarray) -> tuple[list[float], list[int]]:
        if len(known := self._states) > _MOST_STATES:
            known = self._states = {}  # Another thread may still be using the old one.
        if new := [each for each in dict.fromkeys(contexts) if each not in known]:
            mark = self.start[0]  # The model's own `matched` would add half to the time of a step.
            lengths = (
                1 + len(each) - each.count(END) - each.count(mark) + (each[-1] == mark) for each in new
            )
            found = zip(*self._model.normalised_states(np.array(new)), lengths, strict=True)
            known.update(zip(new, found, strict=True))
        states, normalisers, matched = zip(*map(known.__getitem__, contexts), strict=True)
        logs = self._model.log_probs_after(np.array(states), np.array(normalisers), words)
        return logs.tolist(), list(matched)


class _MixturePredictor(Predictor):
    """A context has the words that the bins read, those that the cache reads, and each part's context."""

    def __init__(self, model: Mixture) -> None:
        super().__init__(model)
        self._mixture, self._parts = model, list(map(predictor_of, model.parts))
        self._history = model.cache.reach.history if model.cache else 0
        self._blank: Context = (END, END) * bool(model.contexts), (), *[None] * len(self._parts)
        marks = (len(model.vocabulary),) * len(self._blank[0])
        self.start = marks, (), *(part.start for part in self._parts)
        self._weights = Memo[Context, list[float]](self._weights_after, _MOST_STEPS)
        self._cached = Memo[Context, tuple[np.ndarray, np.ndarray]](self._cache_after, _MOST_CACHED, len)
        self._directions = Memo[Context, Any](lambda history: None, _MOST_CACHED, len)

    def step(self, context: Context, word: int) -> Step:
        context = context or self._blank
        steps = [part.step(own, word) for part, own in zip(self._parts, context[2:], strict=True)]
        return self._mixed(context, word, steps)

    def steps(self, contexts: Sequence[Context], words: Sequence[int]) -> list[Step]:
        contexts = [each or self._blank for each in contexts]
        by_part = (
            part.steps([each[at] for each in contexts], words) for at, part in enumerate(self._parts, 2)
        )
        return list(map(self._mixed, contexts, words, zip(*by_part, strict=True)))

    def _mixed(self, context: Context, word: int, steps: Sequence[Step]) -> Step:
        (recent, history), (logs, lengths, after) = context[:2], zip(*steps, strict=True)
        probs = list(map(math.exp, logs))
        if self._history:  # An empty cache says what the first model does.
            probs.append(self._in_cache(history, word) if history else probs[0])
            history = (*history, word)[-self._history :]
        total = sum(weight * prob for weight, prob in zip(self._weights[recent], probs, strict=True))
        following = (word, *recent)[: len(recent)], history, *after
        is_blank = word == END or following == self._blank
        return math.log(total) if total else max(logs), max(lengths), None if is_blank else following

    def _weights_after(self, recent: tuple[int, ...]) -> list[float]:
        mixture = self._mixture
        weights = mixture.weights if mixture.weights_alone is None else mixture.weights_alone
        return list(weights[mixture.contexts.bins(np.array([recent]))[0] if mixture.contexts else 0].tolist())

    def _in_cache(self, history: tuple[int, ...], word: int) -> float:
        words, shares = self._cached[history]
        return float(shares[words == word].sum())

    def _cache_after(self, history: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the cache's words and their shares. Only the newest word's state is usually computed."""
        cache, similarities = self._mixture.cache, 0
        assert cache
        words = np.array(history[-cache.size :])
        if cache.keys:
            earlier, order = self._directions.get(history[:-1]), cache.reach.order
            new = len(words) + 1 if earlier is None else 1
            tokens = np.array([*[END] * order, *history[-order - new :], END])
            states = cache.directions(tokens, np.arange(len(tokens))[-new:], crosses=False)
            states = states if earlier is None else np.concatenate([earlier[-len(words) :], states])
            self._directions.keep(history[1 - self._history :], states)
            similarities = states[:-1] @ states[-1]
        weights = cache.weighting.of(similarities, np.log(np.arange(len(words), 0, -1)))
        return words, weights / weights.sum()
