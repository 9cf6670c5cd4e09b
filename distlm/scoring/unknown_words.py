"""Guess the features of each unknown word while scoring, to predict the words after it better."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from distlm.data.examples import Examples
from distlm.data.vocabulary import END, UNKNOWN
from distlm.model.inference import NeuralModel, NeuralModelBase
from distlm.model.new_words import guess_features
from distlm.scoring.mixture import Mixture
from distlm.scoring.models import StorableModel

_MOST_REMEMBERED = 2**14


def with_inferred_words(model: StorableModel, spellings: Sequence[str]) -> StorableModel:
    """Wrap the model for one pass, in order, over a text whose unknown words are `spellings`."""
    if isinstance(model, Mixture):
        return replace(model, parts=[with_inferred_words(part, spellings) for part in model.parts])
    return _InferringModel(model, iter(spellings)) if isinstance(model, NeuralModel) else model


class _InferringModel(NeuralModelBase):
    """This model gives a new word the mean of the features guessed for it so far in the record."""

    def __init__(self, network: NeuralModel, spellings: Iterator[str]) -> None:
        super().__init__(network.stored)
        self._network, self._spellings, self.vocabulary = network, spellings, network.vocabulary
        self._sums = OrderedDict[str, tuple[np.ndarray, int]]()
        self._recent = np.zeros((self.order - 1, network.stored.config.features), np.float32)

    def log_probs(self, examples: Examples) -> np.ndarray:
        contexts, targets = examples
        is_new = targets == UNKNOWN
        spellings = [next(self._spellings) for _ in range(is_new.sum())]
        guesses = guess_features(self._network, contexts[is_new], spellings)
        occurrences = zip(spellings, guesses, strict=True)
        for target in targets[is_new | (targets == END)].tolist():
            if target == END:
                self._sums.clear()
            else:
                self._average(*next(occurrences))

        # The k-th unknown word in a context is the k-th most recent unknown target.
        table = np.concatenate([self._recent, guesses])
        earlier = len(self._recent) + np.cumsum(is_new) - is_new
        rows = earlier[:, None] - np.cumsum(contexts == UNKNOWN, axis=1)
        self._recent = table[-len(self._recent) :]
        extended = np.where(contexts == UNKNOWN, self.stored.vocab_size + 1 + rows, contexts)
        return self._network.extended(table).log_probs(Examples(extended, targets))

    def states(self, contexts: np.ndarray) -> np.ndarray:
        return self._network.states(contexts)

    def _average(self, word: str, guess: np.ndarray) -> None:
        """Add `guess` to the word's running mean, and overwrite `guess` with that mean."""
        total, count = self._sums.pop(word, (0.0, 0))
        self._sums[word] = total, count = guess + total, count + 1
        guess[:] = total / count
        if len(self._sums) > _MOST_REMEMBERED:
            self._sums.popitem(last=False)
