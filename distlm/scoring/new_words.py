"""Features for words outside the vocabulary, from what the network expected in their place."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.corpus.examples import Examples
from distlm.corpus.vocabulary import END, UNKNOWN
from distlm.features.lookup import Features
from distlm.scoring.mixture import Mixture
from distlm.scoring.models import StorableModel
from distlm.scoring.neural import Network, NeuralModel, tabulated

_MOST_REMEMBERED = 2**14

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


def learning(model: StorableModel, spellings: Sequence[str]) -> StorableModel:
    """The model for one pass, in order, over a text whose unknown words are spelt so."""
    if isinstance(model, Mixture):
        return replace(model, parts=[learning(part, spellings) for part in model.parts])
    return _Learner(model, iter(spellings)) if isinstance(model, NeuralModel) else model


class _Learner(Network):
    """A new word has the mean of the features guessed at its occurrences so far in the record."""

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

        # The k-th unknown word of a context is the k-th last that was a target.
        table = np.concatenate([self._recent, guesses])
        earlier = len(self._recent) + np.cumsum(is_new) - is_new
        rows = earlier[:, None] - np.cumsum(contexts == UNKNOWN, axis=1)
        self._recent = table[-len(self._recent) :]
        extended = np.where(contexts == UNKNOWN, self.stored.vocab_size + 1 + rows, contexts)
        return self._network.extended(table).log_probs(Examples(extended, targets))

    def _average(self, word: str, guess: np.ndarray) -> None:
        """Replaces `guess` with the mean."""
        total, count = self._sums.pop(word, (0.0, 0))
        self._sums[word] = total, count = guess + total, count + 1
        guess[:] = total / count
        if len(self._sums) > _MOST_REMEMBERED:
            self._sums.popitem(last=False)
