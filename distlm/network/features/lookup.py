"""Features looked up for a batch, and their gradients handed back."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from distlm.network.devices import to_device
from distlm.network.parameter import Gradients, Parameter


class Lookup(NamedTuple):
    values: Tensor
    backward: Callable[[Tensor, Gradients], None]
    """Takes the gradient on them. No collective: every vocabulary shard has it, and keeps its own rows."""


class Source(Protocol):
    """One term of every word's features."""

    @property
    def table(self) -> Parameter: ...

    def look_up(self, words: np.ndarray) -> Lookup:
        """Of distinct ids, among which V is the start mark: (words, features)."""


class Features:
    def __init__(self, sources: Sequence[Source]) -> None:
        """The first has a row for each word."""
        self.sources = sources

    def of_words(self, words: np.ndarray) -> Lookup:
        """Of distinct ids. One collective for each sharded table."""
        terms = [source.look_up(words) for source in self.sources]

        def backward(grad_values: Tensor, gradients: Gradients) -> None:
            for term in terms:
                term.backward(grad_values, gradients)

        return Lookup(reduce(torch.add, (term.values for term in terms)), backward)

    def of_contexts(self, contexts: np.ndarray, mine: slice) -> Lookup:
        """x for the examples `mine` of a global batch: (examples, (order - 1) * features)."""
        words, places = np.unique(contexts, return_inverse=True)
        found, words_backward = self.of_words(words)
        my_places = to_device(places.reshape(contexts.shape)[mine].ravel(), found.device)
        width = found.shape[1]

        def backward(grad_x: Tensor, gradients: Gradients) -> None:
            words_backward(
                torch.zeros_like(found).index_add_(0, my_places, grad_x.reshape(-1, width)), gradients
            )

        return Lookup(found.index_select(0, my_places).view(-1, contexts.shape[1] * width), backward)
