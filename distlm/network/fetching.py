"""A fetch gets rows of a table from the workers that hold them, and later takes their gradients back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distlm.network.devices import to_device
from distlm.network.parameter import Gradients, Parameter
from distlm.parallel.ownership import Route


class Lookup(NamedTuple):
    values: Tensor
    backward: Callable[[Tensor, Gradients], None]
    """This takes the gradient on `values`."""


def fetch(table: Parameter, rows: np.ndarray) -> Lookup:
    """Return the given global rows, with zeros for negative ones. All that share the table must call this."""
    route, device = Route(table.ownership, rows), table.value.device
    values = route.from_owners(table.read(to_device(route.requested, device)))
    places = None
    if table.ownership.owners.size > 1 or len(route.places) < len(rows):
        places = to_device(route.places, device)
        values = values.new_zeros(len(rows), values.shape[1]).index_copy_(0, places, values)

    def backward(grad_values: Tensor, gradients: Gradients) -> None:
        if not table.frozen:
            sent = grad_values if places is None else grad_values.index_select(0, places)
            gradients.add_rows(table, route.requested, route.to_owners(sent))

    return Lookup(table.ownership.shards.sum(values), backward)
