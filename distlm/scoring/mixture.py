"""A mixture is a weighted sum of the probabilities of models that share a vocabulary, and perhaps a cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from distlm.data.dataset import Dataset
from distlm.data.examples import NO_TEXT, Examples, Passage, Reach, examples_at
from distlm.data.vocabulary import END
from distlm.errors import DamagedError
from distlm.ngram.interpolated import ContextCounts, fit_weights
from distlm.ngram.model import NgramModel
from distlm.ngram.trie import count_bigrams
from distlm.scoring.models import StorableModel
from distlm.store.folder import MANIFEST, Folder
from distlm.store.manifests import MixtureModel
from distlm.store.model_folder import MIXTURE, StoredModel, commit_model
from distlm.store.tensors import write_arrays
from distlm.store.validation import check_shape

FITTED_TOKENS = 250_000
MOST_WORDS = 10_000
"""A cache holds no more than this."""

_BIN_ORDER = 3
_EM_ROUNDS, _TRIAL_ROUNDS = 100, 15
_TRIAL_PASSAGES, _TRIAL_TOKENS = 16, 2048  # The cache's weighting is chosen on this much of the text.
_QUERIES, _STATES = 256, 2**14
_SHARPNESSES, _FORGETTINGS = (2.0, 4.0, 6.0, 8.0, 11.0, 14.0, 18.0, 24.0), (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass
class Mixture:
    parts: Sequence[StorableModel]
    weights: np.ndarray
    """The shape is (bins, parts), with one more column if there is a cache."""
    contexts: ContextCounts | None = None
    """These counts assign each example to a bin. Without them there is only one bin."""
    cache: "Cache | None" = None
    weights_alone: np.ndarray | None = None
    """A cache is worth less within one record, so a mixture that has one takes these weights there."""

    def __post_init__(self) -> None:
        self.vocabulary = self.parts[0].vocabulary
        reaches = [Reach(_BIN_ORDER if self.contexts else 2), *(part.reach for part in self.parts)]
        if self.cache:
            reaches.append(self.cache.reach)
        self.reach = Reach(*map(max, zip(*reaches, strict=True)))
        self.order = self.reach.order

    @classmethod
    def equal(
        cls, parts: Sequence[StorableModel], binned_by: Dataset | None = None, cached: int | None = None
    ) -> Self:
        """Mix with equal weights. `binned_by` adds an interpolated trigram's bins for that data."""
        contexts = ContextCounts.of(*count_bigrams(binned_by)) if binned_by else None
        bins, columns = contexts.bin_count if contexts else 1, len(parts) + bool(cached)
        cache = Cache.beside(parts, cached, Weighting()) if cached else None
        return cls(parts, np.full((bins, columns), 1 / columns), contexts, cache)

    def log_probs(self, examples: Examples) -> np.ndarray:
        return self.combined(self.with_cache(self.by_part(examples), examples), examples)

    def by_part(self, examples: Examples) -> np.ndarray:
        """Return each model's log probabilities, shaped (parts, examples)."""
        return np.stack([part.log_probs(self._seen(examples, part.reach)) for part in self.parts])

    def with_cache(self, by_part: np.ndarray, examples: Examples) -> np.ndarray:
        """Add a row for the cache, if there is one."""
        return _with_row(by_part, self.cache.probs(examples)) if self.cache else by_part

    def matched(self, examples: Examples) -> np.ndarray:
        return np.max([part.matched(self._seen(examples, part.reach)) for part in self.parts], axis=0)

    def combined(self, by_part: np.ndarray, examples: Examples) -> np.ndarray:
        weights = self.weights
        if self._is_alone(examples) and self.weights_alone is not None:
            weights = self.weights_alone
        return np.logaddexp.reduce(by_part + np.log(weights)[self._bins(examples)].T)

    def fit(self, by_part: np.ndarray, examples: Examples, rounds: int = _EM_ROUNDS) -> np.ndarray:
        """Fit and return the weights that these examples take."""
        relative = np.exp(by_part - by_part.max(0))
        weights = fit_weights(relative, self._bins(examples), len(self.weights), rounds)
        if self._is_alone(examples):
            self.weights_alone = weights
        else:
            self.weights = weights
        return weights

    def _is_alone(self, examples: Examples) -> bool:
        return bool(self.cache) and isinstance(examples, Passage) and not examples.crosses

    def fit_cache(self, by_part: np.ndarray, examples: Examples) -> None:
        """Choose the cache's weighting by how well it mixes with the models, on a few passages."""
        assert self.cache
        stride, candidates = max(examples.size // _TRIAL_PASSAGES, _TRIAL_TOKENS), self.cache.candidates()
        passages = [
            range(at, min(at + _TRIAL_TOKENS, examples.size)) for at in range(0, examples.size, stride)
        ]
        trials = np.hstack([self.cache.probs_under(examples.take(rows), candidates) for rows in passages])
        rows = np.concatenate(passages)
        tried = Examples(examples.contexts[rows], examples.targets[rows])

        def log_likelihood(probs: np.ndarray) -> float:
            self.fit(every := _with_row(by_part[:, rows], probs), tried, _TRIAL_ROUNDS)
            return float(self.combined(every, tried).sum())

        self.cache.weighting = candidates[np.argmax(list(map(log_likelihood, trials)))]

    def _seen(self, examples: Examples, reach: Reach) -> Examples:
        """Cut the contexts down to what a model with a shorter reach is meant to see."""
        seen = examples.of_order(reach.order, keeps_text=reach.memory > 0)
        return seen.within_records(len(self.vocabulary)) if self.reach.crosses and not reach.crosses else seen

    def _bins(self, examples: Examples) -> np.ndarray:
        if not self.contexts:
            return np.zeros(examples.size, np.int64)
        return self.contexts.bins(self._seen(examples, Reach(_BIN_ORDER)).contexts)

    def save(self, folder: Folder) -> None:
        for number, part in enumerate(self.parts):
            part.save(part_folder(folder, number))
        self.commit(folder)

    def commit(self, folder: Folder) -> None:
        pieces = write_arrays(folder, self.contexts.arrays() if self.contexts else {})
        model: dict[str, Any] = {"weights": self.weights.tolist()}
        if self.cache and self.weights_alone is not None:
            model["cache"] = {"size": self.cache.size, **self.cache.weighting._asdict()}
            model["weights_alone"] = self.weights_alone.tolist()
        commit_model(folder, self.vocabulary.stored(), pieces, family=MIXTURE, model=model)

    @classmethod
    def load(cls, stored: StoredModel, load_part: Callable[[StoredModel], StorableModel]) -> Self:
        model, arrays = stored.manifest["model"], stored.arrays()
        check_shape(model, MixtureModel, stored.folder / MANIFEST, "model")
        weights, about = np.array(model["weights"]), model.get("cache")
        count = weights.shape[1] - bool(about)
        parts = [load_part(StoredModel(part_folder(stored.folder, number))) for number in range(count)]
        cache = alone = None
        if about:
            cache = Cache.beside(parts, about["size"], Weighting(about["sharpness"], about["forgetting"]))
            alone = np.array(model["weights_alone"])
        contexts = ContextCounts.from_arrays(arrays) if arrays else None
        if len(weights) != (contexts.bin_count if contexts else 1):
            raise DamagedError(f"{stored.folder} is damaged: it lacks the weights of a bin")
        return cls(parts, weights, contexts, cache, alone)


def part_folder(mixture: Folder, number: int) -> Folder:
    return mixture / f"parts/{number}"


def networks_in(model: StorableModel) -> Iterator[StorableModel]:
    if isinstance(model, Mixture):
        for part in model.parts:
            yield from networks_in(part)
    elif not isinstance(model, NgramModel):
        yield model


def _with_row(by_part: np.ndarray, cached: np.ndarray) -> np.ndarray:
    """Add the cache's log probabilities. Where it is empty, it says what the first model does."""
    with np.errstate(divide="ignore"):
        return np.vstack([by_part, np.where(np.isnan(cached), by_part[0], np.log(cached))])


class Keys(Protocol):
    """A network gives the cache its states."""

    reach: Reach

    def states(self, contexts: np.ndarray) -> np.ndarray: ...


class Weighting(NamedTuple):
    sharpness: float = 0.0
    forgetting: float = 0.0

    def of(self, similarities: Any, log_ages: np.ndarray) -> np.ndarray:
        """Cosines are at most 1 and ages at least 1, so no weight overflows."""
        return np.asarray(np.exp(self.sharpness * similarities - self.forgetting * log_ages))


@dataclass
class Cache:
    """A cache predicts that the text will repeat one of its last `size` words.

    Each of those words gets a weight in proportion to exp(sharpness x similarity - forgetting x ln(age)), and
    a word's probability is the sum over its occurrences. The similarity is the cosine between a network's
    states before that occurrence and now (Grave et al., 2017). Without a network, the cache only counts.
    """

    size: int
    vocab_size: int
    keys: Keys | None
    weighting: Weighting

    @classmethod
    def beside(cls, parts: Sequence[StorableModel], size: int, weighting: Weighting) -> Self:
        """Make a cache that goes by the states of the parts' first network, if they have one."""
        network: Any = next((network for part in parts for network in networks_in(part)), None)
        return cls(size, len(parts[0].vocabulary), network, weighting)

    @property
    def reach(self) -> Reach:
        return Reach(self.keys.reach.order if self.keys else 2, True, self.size)

    def candidates(self) -> list[Weighting]:
        """Return the weightings to choose from."""
        sharpnesses = _SHARPNESSES if self.keys else (0.0,)
        return [Weighting(sharpness, forgetting) for sharpness in sharpnesses for forgetting in _FORGETTINGS]

    def probs(self, examples: Examples) -> np.ndarray:
        """Return each target's probability, or NaN where there is no earlier word to go by."""
        return self.probs_under(examples, [self.weighting])[0]

    def probs_under(self, examples: Examples, weightings: Sequence[Weighting]) -> np.ndarray:
        found = np.full((len(weightings), examples.size), np.nan)
        if not isinstance(examples, Passage):
            return found
        places, which = np.unique(examples.positions, return_inverse=True)
        by_place = np.argsort(which, kind="stable")
        edges = np.append(0, np.cumsum(np.bincount(which)))
        for part, words, similarities, ages in self._comparisons(examples, places):
            chosen = by_place[edges[part.start] : edges[part.stop]]
            rows, targets = which[chosen] - part.start, examples.targets[chosen]
            is_alone = part.stop - part.start == 1  # One position may be asked about every word.
            matches = None if is_alone else np.nonzero(words == targets[:, None])
            is_seen, log_ages = ages > 0, np.log(np.maximum(ages, 1))
            is_empty = ~is_seen.any(1)
            for number, weighting in enumerate(weightings):
                weights = weighting.of(similarities, log_ages) * is_seen
                if matches is None:
                    sums = np.bincount(np.maximum(words, 0), weights[0], self.vocab_size)[targets]
                else:
                    sums = np.bincount(matches[0], weights[rows[matches[0]], matches[1]], len(rows))
                totals = np.where(is_empty, np.nan, weights.sum(1, dtype=np.float64))
                found[number, chosen] = sums / totals[rows]
        return found

    def _comparisons(
        self, text: Passage, places: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray, Any, np.ndarray]]:
        """Yield a few places at a time, the words before them, their similarities, and their ages.

        The age of a word that a place may not see is 0.
        """
        for group in _near(places, _STATES):
            start, stop = max(places[group.start] - self.size, 0), places[group.stop - 1] + 1
            is_edge = text.tokens[start:stop] <= (NO_TEXT if text.crosses else END)
            follows_edge = np.append(False, is_edge[:-1])
            oldest = np.maximum.accumulate(np.where(follows_edge, np.arange(stop - start), 0))
            first = start + oldest[places[group.start] - start]
            states = self.directions(text.tokens, np.arange(first, stop), text.crosses) if self.keys else None
            for part in _near(places[group], _QUERIES):
                now = places[group][part]
                floors = np.maximum(start + oldest[now - start], now - self.size)
                earlier = np.arange(floors[0], now[-1])
                ages = (now[:, None] - earlier).astype(np.float32)
                ages[(ages < 1) | (earlier < floors[:, None])] = 0
                similarities = 0 if states is None else states[now - first] @ states[earlier - first].T
                among_places = slice(group.start + part.start, group.start + part.stop)
                yield among_places, text.tokens[earlier], similarities, ages

    def directions(self, tokens: np.ndarray, positions: np.ndarray, crosses: bool) -> np.ndarray:
        """Return the network's states before some positions, scaled to a length of 1."""
        assert self.keys
        reach = Reach(self.keys.reach.order, self.keys.reach.crosses and crosses)
        states = self.keys.states(examples_at(tokens, positions, self.vocab_size, reach).contexts)
        return np.asarray(states / np.maximum(np.linalg.norm(states, axis=1, keepdims=True), 1e-12))


def _near(places: np.ndarray, distance: int) -> Iterator[slice]:
    """Cut sorted places into runs that each lie within a distance."""
    start = 0
    while start < len(places):
        yield slice(start, start := int(places.searchsorted(places[start] + distance)))
