"""The word features C: rows looked up for a batch, and their gradients handed back."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from distlm.model.devices import to_device
from distlm.model.parameter import Gradients, Parameter
from distlm.parallel.mesh import Axis


class Lookup(NamedTuple):
    x: Tensor
    """(examples, (order - 1) * features)"""
    places: Tensor
    """Of each of this data shard's context words, among the distinct words of the global batch."""
    words: int
    """How many of those there are."""
    own: slice
    """The ones whose rows this worker holds,"""
    rows: Tensor
    """and where they are in its table."""


class Features:
    """A range of rows, shared out over `axis`. On an axis of one, every worker has the whole table."""

    def __init__(self, table: Parameter, axis: Axis) -> None:
        self.table, self._axis = table, axis

    def look_up(self, contexts: np.ndarray, mine: slice) -> Lookup:
        """The features of the examples `mine` of a global batch. One collective, if the table is sharded."""
        rows, device = self.table.rows, self.table.value.device
        words, places = np.unique(contexts, return_inverse=True)
        own = slice(*np.searchsorted(words, [rows.start, rows.stop]).tolist())
        index = to_device(words[own] - rows.start, device)
        found = self.table.read(index)
        if self._axis.size > 1:
            every = found.new_zeros(len(words), found.shape[1])
            every[own] = found
            found = self._axis.sum(every)
        my_places = to_device(places.reshape(contexts.shape)[mine].ravel(), device)
        x = found.index_select(0, my_places).view(-1, contexts.shape[1] * found.shape[1])
        return Lookup(x, my_places, len(words), own, index)

    def backward(self, lookup: Lookup, on_x: Tensor, gradients: Gradients) -> None:
        """No collective: every worker on the axis has the same gradient on x, and keeps its own rows."""
        width = self.table.value.shape[1]
        summed = on_x.new_zeros(lookup.words, width).index_add_(0, lookup.places, on_x.reshape(-1, width))
        gradients.add_rows(self.table, lookup.rows, summed[lookup.own])
