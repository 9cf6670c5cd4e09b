"""This module hands a parameter's arrays, and the step's rates, to the kernels that read and update rows."""

import math

import numpy as np
from torch import Tensor

from distlm.kernels.update import BETAS, read_rows, update_rows
from distlm.model.parameter import Parameter
from distlm.step.schedule import Rate


def as_matrix(tensor: Tensor) -> np.ndarray:
    """Return a weight's memory as a matrix, in which a vector of biases is one row."""
    return np.atleast_2d(tensor.detach().numpy())


class Updates:
    def __init__(self) -> None:
        self._rates = np.zeros(2, np.float32)
        self._decay_before, self._decay_after = np.zeros(1), np.zeros(1)

    def set_rate(self, rate: Rate, parameter: Parameter, is_adam: bool) -> None:
        """Prepare for a step. All parameters have decayed alike, so any one of them will do."""
        first, second = (1 - beta**rate.step if is_adam else 1 for beta in BETAS)
        self._rates[:] = rate.lr / first, 1 / math.sqrt(second)
        self._decay_before[0] = parameter.applied_decay()
        self._decay_after[0] = parameter.applied_decay(rate.shrink)

    def read(self, out: np.ndarray, parameter: Parameter, positions: np.ndarray) -> None:
        markers = None if parameter.marker is None else parameter.marker.numpy()
        anchor = None if parameter.anchor is None else as_matrix(parameter.anchor)
        table = as_matrix(parameter.value)
        read_rows(out, table, positions, _decayed_columns(parameter), self._decay_before, markers, anchor)

    def update(self, parameter: Parameter, rows: np.ndarray | slice, gradient: np.ndarray) -> None:
        """Update the rows at some positions of a table that has markers, or a block of one that has none."""
        if isinstance(rows, slice):
            block, positions, markers = rows, None, self._decay_before
        else:
            assert parameter.marker is not None
            block, positions, markers = slice(None), rows, parameter.marker.numpy()
        tensors = (
            parameter.value,
            parameter.moments.get("mean"),
            parameter.moments.get("square"),
            parameter.anchor,
        )
        *weights, anchor = (None if each is None else as_matrix(each)[block] for each in tensors)
        floor, decayed = 0.0 if parameter.nonnegative else -math.inf, _decayed_columns(parameter)
        update_rows(
            *weights, gradient, self._rates, floor, positions, decayed, self._decay_after, markers, anchor
        )


def _decayed_columns(parameter: Parameter) -> int:
    return len(range(parameter.value.shape[-1])[parameter.decayed])
