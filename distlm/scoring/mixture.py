"""A mixture is a weighted sum of the probabilities of two models that share a vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from distlm.corpus.dataset import Dataset
from distlm.corpus.examples import Examples
from distlm.model_folder import MIXTURE, StoredModel, commit_model
from distlm.ngram.counting import count, training_text
from distlm.ngram.weights import ContextCounts, fit_weights
from distlm.scoring.models import StorableModel
from distlm.store.folder import Folder
from distlm.store.tensors import write_arrays

FITTED_TOKENS = 250_000

_BIN_ORDER = 3
_EM_ROUNDS = 100


@dataclass
class Mixture:
    parts: Sequence[StorableModel]
    weights: np.ndarray
    """The shape is (bins, parts)."""
    contexts: ContextCounts | None = None
    """These counts assign each example to a bin. Without them there is only one bin."""

    def __post_init__(self) -> None:
        self.vocabulary = self.parts[0].vocabulary
        self.order = max(_BIN_ORDER if self.contexts else 0, *(part.order for part in self.parts))

    @classmethod
    def equal(cls, parts: Sequence[StorableModel], binned_by: Dataset | None = None) -> Self:
        """Mix with equal weights. `binned_by` adds an interpolated trigram's bins for that data."""
        contexts = None
        if binned_by:
            ids = training_text(binned_by, _BIN_ORDER)
            contexts = ContextCounts.of(count(ids, binned_by.vocab_size, _BIN_ORDER))
        bins = contexts.bin_count if contexts else 1
        return cls(parts, np.full((bins, len(parts)), 1 / len(parts)), contexts)

    def log_probs(self, examples: Examples) -> np.ndarray:
        return self.combined(self.by_part(examples), examples)

    def by_part(self, examples: Examples) -> np.ndarray:
        """Return each part's log probabilities, shaped (parts, examples)."""
        return np.stack([part.log_probs(examples.of_order(part.order)) for part in self.parts])

    def matched(self, examples: Examples) -> np.ndarray:
        return np.max([part.matched(examples.of_order(part.order)) for part in self.parts], axis=0)

    def combined(self, by_part: np.ndarray, examples: Examples) -> np.ndarray:
        return np.logaddexp.reduce(by_part + np.log(self.weights)[self._bins(examples)].T)

    def fit(self, by_part: np.ndarray, examples: Examples) -> None:
        relative = np.exp(by_part - by_part.max(0))
        self.weights = fit_weights(relative, self._bins(examples), len(self.weights), _EM_ROUNDS)

    def _bins(self, examples: Examples) -> np.ndarray:
        return self.contexts.bins(examples.contexts) if self.contexts else np.zeros(examples.size, np.int64)

    def save(self, folder: Folder) -> None:
        self.save_parts(folder)
        self.commit(folder)

    def save_parts(self, folder: Folder) -> None:
        for number, part in enumerate(self.parts):
            part.save(folder / f"parts/{number}")

    def commit(self, folder: Folder) -> None:
        pieces = write_arrays(folder, self.contexts.arrays() if self.contexts else {})
        model = {"weights": self.weights.tolist()}
        commit_model(folder, self.vocabulary.stored(), pieces, family=MIXTURE, model=model)

    @classmethod
    def load(cls, stored: StoredModel, load_part: Callable[[StoredModel], StorableModel]) -> Self:
        weights, arrays = np.array(stored.manifest["model"]["weights"]), stored.arrays()
        parts = [load_part(StoredModel(stored.folder / f"parts/{each}")) for each in range(weights.shape[1])]
        return cls(parts, weights, ContextCounts.from_arrays(arrays) if arrays else None)
