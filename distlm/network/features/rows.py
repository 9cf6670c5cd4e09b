"""A row source reads a word's features from one row of a table, which may be the output layer's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from distlm.network.devices import to_device
from distlm.network.features.lookup import Lookup
from distlm.network.parameter import Gradients, Parameter
from distlm.parallel.mesh import Axis


class RowSource(NamedTuple):
    table: Parameter
    """This holds the worker's range of rows. Its column of biases, if any, is not part of the features."""
    axis: Axis
    rows_of: Callable[[np.ndarray], np.ndarray] = np.asarray
    """This maps word ids to global rows. An id with a negative row gets zeros."""

    def look_up(self, words: np.ndarray) -> Lookup:
        """Read the words' rows, with one collective if the table is sharded."""
        table, rows = self.table, self.rows_of(words)
        held = table.held(rows)
        index, places = rows[held] - table.rows.start, to_device(held, table.value.device)
        found = table.read(to_device(index, table.value.device))[:, table.decayed].contiguous()
        has_all = len(held) == len(rows)
        if not has_all:
            found = found.new_zeros(len(rows), found.shape[1]).index_copy_(0, places, found)

        def backward(grad_values: Tensor, gradients: Gradients) -> None:
            own = grad_values if has_all else grad_values.index_select(0, places)
            has_biases = own.shape[1] != table.value.shape[1]
            gradients.add_rows(table, index, pad(own, (0, 1)) if has_biases else own)

        return Lookup(self.axis.sum(found), backward)

    def assign(self, words: np.ndarray, values: Tensor) -> None:
        """Before training, set the features of those words whose rows are here."""
        rows = self.rows_of(words)
        held = self.table.held(rows)
        for tensor in (self.table.value, self.table.anchor):
            if tensor is not None:
                tensor[:, self.table.decayed][rows[held] - self.table.rows.start] = values[held].to(tensor)
