"""Define what scoring needs from any language model, and the unigram baseline."""

from typing import Protocol, runtime_checkable

import numpy as np

from distlm.data.examples import Examples, Reach
from distlm.data.vocabulary import Vocabulary, log_unigram
from distlm.store.folder import Folder


class LanguageModel(Protocol):
    @property
    def order(self) -> int: ...

    @property
    def reach(self) -> Reach: ...

    @property
    def vocabulary(self) -> Vocabulary: ...

    def log_probs(self, examples: Examples) -> np.ndarray:
        """Return each target's exactly normalised log probability in nats, as float64.

        An end mark in a context stands for a word that is not given.
        """


class StorableModel(LanguageModel, Protocol):
    def matched(self, examples: Examples) -> np.ndarray:
        """Return how many words each probability rests on, counting the target and a start mark."""

    def save(self, folder: Folder) -> None:
        """Save the model as a self-contained model folder."""


@runtime_checkable
class Normalising(Protocol):
    def terms(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Return each target's log probability and its context's log normaliser."""


class Unigram:
    """This model predicts the training frequencies, with add-one smoothing."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.order, self.reach, self.vocabulary = 2, Reach(2), vocabulary
        self._log_probs = log_unigram(vocabulary.counts)

    def log_probs(self, examples: Examples) -> np.ndarray:
        return self._log_probs[examples.targets]
