"""The features of a batch are looked up together with a function that passes their gradients back."""

from collections.abc import Sequence
from functools import reduce
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distlm.model.devices import fixed_size, to_device
from distlm.model.fetching import Lookup
from distlm.model.parameter import Gradients, Parameter


class Source(Protocol):
    """A source supplies one term of the sum that makes each word's features."""

    @property
    def table(self) -> Parameter: ...

    def look_up(self, words: np.ndarray) -> Lookup:
        """Look up (words, features) for word ids. The id V is the start mark."""


class Features:
    def __init__(self, sources: Sequence[Source]) -> None:
        """Sum over `sources`, of which the first must have a row for each word."""
        self.sources = sources

    def of_words(self, words: np.ndarray) -> Lookup:
        """Look up word ids. Every worker that shares a table must call this."""
        terms = [source.look_up(words) for source in self.sources]

        def backward(grad_values: Tensor, gradients: Gradients) -> None:
            for term in terms:
                term.backward(grad_values, gradients)

        return Lookup(lambda: reduce(torch.add, (term.read() for term in terms)), backward)

    def of_contexts(self, contexts: np.ndarray) -> Lookup:
        """Look up x, (examples, (order - 1) * features)."""
        words, inverse = np.unique(contexts, return_inverse=True)
        words, context = fixed_size(words, contexts.size), contexts.shape[1]
        found = self.of_words(words)
        positions = to_device(inverse.ravel(), self.sources[0].table.value.device)

        def read() -> Tensor:
            rows = found.read()
            return rows.index_select(0, positions).view(-1, context * rows.shape[1])

        def backward(grad_x: Tensor, gradients: Gradients) -> None:
            grad_each = grad_x.reshape(-1, grad_x.shape[1] // context)
            grad_found = grad_x.new_zeros(len(words), grad_each.shape[1])
            found.backward(grad_found.index_add_(0, positions, grad_each), gradients)

        return Lookup(read, backward)
