"""Guess features for words outside the vocabulary, from what the network expected in their place."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.data.vocabulary import END
from distlm.model.features import Features
from distlm.model.inference import NeuralModel, tabulated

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
        return network.spelling.of_new(words).numpy()
    return np.zeros((len(words), network.stored.config.features), np.float32)


def _weighted_features(network: NeuralModel) -> Tensor:
    """Return each word's features less its spelling's, and a 1, all times its weight in a guess."""
    own = torch.from_numpy(network.input_vectors())
    if network.spelling:
        own = own - tabulated(Features([network.spelling]), len(own), range(len(own)), own.shape[1])
    weights = 1 / (network.vocabulary.counts + 1)  # A new word resembles the rare words most.
    weights[END] = 0
    return pad(own, (0, 1), value=1.0) * torch.from_numpy(weights).float()[:, None]
