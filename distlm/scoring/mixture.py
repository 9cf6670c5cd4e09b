"""A mixture is a weighted sum of the probabilities of models that share a vocabulary, and perhaps a cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from distlm.data.dataset import Dataset
from distlm.data.examples import Examples, Passage, Reach
from distlm.errors import DamagedError
from distlm.ngram.bigrams import count_bigrams
from distlm.ngram.model import NgramModel
from distlm.ngram.weights import ContextCounts, fit_weights
from distlm.scoring.cache import Cache, Weighting
from distlm.scoring.models import StorableModel
from distlm.store.folder import MANIFEST, Folder
from distlm.store.manifests import MixtureModel
from distlm.store.model_folder import MIXTURE, StoredModel, commit_model
from distlm.store.shapes import check_shape
from distlm.store.tensors import write_arrays

FITTED_TOKENS = 250_000

_BIN_ORDER = 3
_EM_ROUNDS, _TRIAL_ROUNDS = 100, 15
_TRIAL_PASSAGES, _TRIAL_TOKENS = 16, 2048  # The cache's weighting is chosen on this much of the text.


@dataclass
class Mixture:
    parts: Sequence[StorableModel]
    weights: np.ndarray
    """The shape is (bins, parts), with one more column if there is a cache."""
    contexts: ContextCounts | None = None
    """These counts assign each example to a bin. Without them there is only one bin."""
    cache: Cache | None = None
    weights_alone: np.ndarray | None = None
    """A cache is worth less within one record, so a mixture that has one takes these weights there."""

    def __post_init__(self) -> None:
        self.vocabulary = self.parts[0].vocabulary
        reaches = [
            Reach(_BIN_ORDER if self.contexts else 2),
            *(each.reach for each in (*self.parts, self.cache) if each),
        ]
        self.reach = Reach(*map(max, zip(*reaches, strict=True)))
        self.order = self.reach.order

    @classmethod
    def equal(
        cls, parts: Sequence[StorableModel], binned_by: Dataset | None = None, cached: int | None = None
    ) -> Self:
        """Mix with equal weights. `binned_by` adds an interpolated trigram's bins for that data."""
        contexts = ContextCounts.of(*count_bigrams(binned_by)) if binned_by else None
        bins, columns = contexts.bin_count if contexts else 1, len(parts) + bool(cached)
        return cls(
            parts, np.full((bins, columns), 1 / columns), contexts, _cache(parts, cached) if cached else None
        )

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
        weights = (
            self.weights_alone
            if self._is_alone(examples) and self.weights_alone is not None
            else self.weights
        )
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
        trials = np.hstack([self.cache.probs_under(examples.take(each), candidates) for each in passages])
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
            model |= {"cache": self.cache.description(), "weights_alone": self.weights_alone.tolist()}
        commit_model(folder, self.vocabulary.stored(), pieces, family=MIXTURE, model=model)

    @classmethod
    def load(cls, stored: StoredModel, load_part: Callable[[StoredModel], StorableModel]) -> Self:
        model, arrays = stored.manifest["model"], stored.arrays()
        check_shape(model, MixtureModel, stored.folder / MANIFEST, "model")
        weights, about = np.array(model["weights"]), model.get("cache")
        count = weights.shape[1] - bool(about)
        parts = [load_part(StoredModel(part_folder(stored.folder, each))) for each in range(count)]
        cache = about and _cache(parts, about["size"], Weighting(about["sharpness"], about["forgetting"]))
        alone = np.array(model["weights_alone"]) if about else None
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


def _cache(parts: Sequence[StorableModel], size: int, weighting: Weighting | None = None) -> Cache:
    """Make a cache that goes by the states of the first network, if there is one."""
    network: Any = next((each for part in parts for each in networks_in(part)), None)
    return Cache(size, len(parts[0].vocabulary), network, weighting or Weighting())


def _with_row(by_part: np.ndarray, cached: np.ndarray) -> np.ndarray:
    """Add the cache's log probabilities. Where it is empty, it says what the first model does."""
    with np.errstate(divide="ignore"):
        return np.vstack([by_part, np.where(np.isnan(cached), by_part[0], np.log(cached))])
