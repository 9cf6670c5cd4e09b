"""A fetch gets rows of a table from the workers that hold them, and later takes their gradients back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.model.devices import fixed_size, scalar_like, to_device
from distlm.model.parameter import Gradients, Parameter
from distlm.parallel.ownership import positions_in, routes


class Lookup(NamedTuple):
    """Making a lookup does its index arithmetic, so that its two functions are device work alone."""

    read: Callable[[], Tensor]
    backward: Callable[[Tensor, Gradients], None]
    """This takes the gradient on what was read."""


def fetch(table: Parameter, rows: np.ndarray) -> Lookup:
    """Look up global rows, with zeros for negative ones. All workers that share the table must call this."""
    (route,) = routes(table.ownership.owners, [positions_in(table.ownership.shard, rows)])
    size, device = len(rows), table.value.device
    # The entries that a graph adds go to one spare row, whose gradient is zero.
    places = to_device(fixed_size(route.places, size, size), device)
    requested = to_device(fixed_size(route.requested, size), device)
    log_decay = scalar_like(table.applied_decay(), table.value, torch.float64)

    def read() -> Tensor:
        found = route.from_owners(table.read(requested, log_decay))
        values = found.new_zeros(size + 1, found.shape[1]).index_copy_(0, places, found)
        return table.ownership.shards.sum(values[:size])

    def backward(grad_values: Tensor, gradients: Gradients) -> None:
        if not table.frozen:
            sent = pad(grad_values, (0, 0, 0, 1)).index_select(0, places)
            gradients.add_rows(table, requested, route.to_owners(sent))

    return Lookup(read, backward)
