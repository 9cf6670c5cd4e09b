"""Features for words outside the vocabulary, from what the network expected in their place."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.corpus.vocabulary import END
from distlm.network.features.lookup import Features
from distlm.network.inference import NeuralModel, tabulated

_stand_ins = WeakKeyDictionary[NeuralModel, Tensor]()


def guess_features(network: NeuralModel, contexts: np.ndarray, spellings: list[str]) -> np.ndarray:
    """Of a new word after each context: the mean of those that could be there, plus its spelling's."""
    if network not in _stand_ins:
        _stand_ins[network] = _weighted_features(network)
    parts = [torch.empty(0, network.stored.config.features)]
    for chances in network.distributions(contexts):
        sums = torch.from_numpy(chances) @ _stand_ins[network]
        parts.append(sums[:, :-1] / sums[:, -1:].clamp(min=1e-30))
    return torch.cat(parts).numpy() + spelt(network, spellings)


def spelt(network: NeuralModel, words: list[str]) -> np.ndarray:
    """The part of their features that spelling gives, which is 0 unless it was trained."""
    if network.spelling and words:
        return network.spelling.of_new(words).numpy()
    return np.zeros((len(words), network.stored.config.features), np.float32)


def _weighted_features(network: NeuralModel) -> Tensor:
    """Each word's features without its spelling's, and a 1, both times its weight in a guess."""
    own = torch.from_numpy(network.input_vectors())
    if network.spelling:
        own = own - tabulated(Features([network.spelling]), len(own), range(len(own)), own.shape[1])
    weights = 1 / (network.vocabulary.counts + 1)  # a new word is like the rare ones
    weights[END] = 0
    return pad(own, (0, 1), value=1.0) * torch.from_numpy(weights).float()[:, None]
