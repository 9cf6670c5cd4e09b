"""A row source reads a word's features from one row of a table, which may be the output layer's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from distlm.model.fetching import Lookup, fetch
from distlm.model.parameter import Gradients, Parameter
from distlm.parallel.ownership import positions_in


class RowSource(NamedTuple):
    table: Parameter
    """Its column of biases, if it has one, is not part of the features."""
    rows_of: Callable[[np.ndarray], np.ndarray] = np.asarray
    """This maps word ids to global rows. An id with a negative row gets zeros."""

    def look_up(self, words: np.ndarray) -> Lookup:
        rows = fetch(self.table, self.rows_of(words))

        def backward(grad_values: Tensor, gradients: Gradients) -> None:
            has_biases = grad_values.shape[1] != self.table.value.shape[1]
            rows.backward(pad(grad_values, (0, 1)) if has_biases else grad_values, gradients)

        return Lookup(lambda: rows.read()[:, self.table.decayed].contiguous(), backward)

    def assign(self, words: np.ndarray, values: Tensor) -> None:
        """Before training, set the features of those words whose rows are here."""
        positions = positions_in(self.table.rows, self.rows_of(words))
        held = np.flatnonzero(positions >= 0)
        for tensor in (self.table.value, self.table.anchor):
            if tensor is not None:
                tensor[:, self.table.decayed][positions[held]] = values[held].to(tensor)
