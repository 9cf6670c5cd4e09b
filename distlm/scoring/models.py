"""What evaluation asks of any language model, and the simplest one."""

from typing import Protocol, runtime_checkable

import numpy as np

from distlm.corpus.examples import Examples
from distlm.corpus.vocabulary import Vocabulary, log_unigram
from distlm.store.folder import Folder


class LanguageModel(Protocol):
    @property
    def order(self) -> int: ...

    @property
    def vocabulary(self) -> Vocabulary: ...

    def log_probs(self, examples: Examples) -> np.ndarray:
        """Each target's exactly normalised log probability in nats: (examples,) float64.

        An end mark in a context stands for a word that is not given.
        """


class StorableModel(LanguageModel, Protocol):
    def matched(self, examples: Examples) -> np.ndarray:
        """How many words each probability rests on, counting the target and a start mark: (examples,)."""

    def save(self, folder: Folder) -> None:
        """As a model folder that needs nothing else."""


@runtime_checkable
class Normalising(Protocol):
    def terms(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Return each target's log probability and its context's log normaliser."""


class Unigram:
    """Training frequencies, with one added to every count."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.order, self.vocabulary = 2, vocabulary
        self._log_probs = log_unigram(vocabulary.counts)

    def log_probs(self, examples: Examples) -> np.ndarray:
        return self._log_probs[examples.targets]
