"""Guess features for words outside the vocabulary, from what the network expected in their place."""

from collections import OrderedDict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.data.examples import Examples
from distlm.data.vocabulary import END, UNKNOWN
from distlm.model.features import Features
from distlm.model.inference import NeuralModel, NeuralModelBase, tabulated

_MOST_REMEMBERED = 2**14

_weighted_cache = WeakKeyDictionary[NeuralModel, Tensor]()


def guess_features(network: NeuralModel, contexts: np.ndarray, spellings: list[str]) -> np.ndarray:
    """Guess a word's features after each context: the predicted words' mean, plus its spelling's."""
    if network not in _weighted_cache:
        _weighted_cache[network] = _weighted_features(network)
    parts = [torch.empty(0, network.stored.config.features, dtype=torch.float32)]
    for probs in network.distributions(contexts):
        sums = torch.from_numpy(probs) @ _weighted_cache[network]
        parts.append(sums[:, :-1] / sums[:, -1:].clamp(min=1e-30))
    return torch.cat(parts).numpy() + spelling_features(network, spellings)


def spelling_features(network: NeuralModel, words: list[str]) -> np.ndarray:
    """Return the part of the words' features that comes from spelling, or 0 if none was trained."""
    if network.spelling and words:
        return network.spelling.of_new(words).numpy(force=True)
    return np.zeros((len(words), network.stored.config.features), np.float32)


def _weighted_features(network: NeuralModel) -> Tensor:
    """Return each word's features less its spelling's, and a 1, all times its weight in a guess."""
    own = torch.from_numpy(network.input_vectors())
    if network.spelling:
        own = own - tabulated(Features([network.spelling]), len(own), range(len(own)), own.shape[1])
    weights = 1 / (network.vocabulary.counts + 1)  # A new word resembles the rare words most.
    weights[END] = 0
    return pad(own, (0, 1), value=1.0) * torch.from_numpy(weights).float()[:, None]


class InferringModel(NeuralModelBase):
    """This model gives a new word the mean of the features guessed for it so far in the record.

    It serves one pass, in order, over a text whose unknown words are `spellings`.
    """

    def __init__(self, network: NeuralModel, spellings: Sequence[str]) -> None:
        super().__init__(network.stored)
        self._network, self._spellings, self.vocabulary = network, iter(spellings), network.vocabulary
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
