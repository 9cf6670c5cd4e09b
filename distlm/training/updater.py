"""The torch step's updater sums a weight's gradients over its uses and data shards, and updates it once."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from distlm.network.devices import to_device
from distlm.network.parameter import ALL, Parameter
from distlm.parallel.mesh import Axis
from distlm.training.buckets import Buckets
from distlm.training.optimizers import Optimizer
from distlm.training.schedule import Rate


class Updater:
    def __init__(self, parameters: Sequence[Parameter], optimizer: Optimizer, axis: Axis) -> None:
        self._parameters, self._optimizer, self._axis = parameters, optimizer, axis
        parameters = [each for each in parameters if not each.frozen]
        # A dense gradient that is complete when it arrives is applied at once, while its rows are
        # in the cache. The others wait for the end of the step.
        waiting = [each for each in parameters if each.marker is None and (each.tied or axis.size > 1)]
        self._dense = Buckets(waiting[::-1], parameters[0].value, axis)
        self._sparse: dict[Parameter, list[tuple[np.ndarray, Tensor]]] = defaultdict(list)
        self._rate = Rate(0, 0.0, 1.0)

    @contextmanager
    def step(self, rate: Rate) -> Iterator["Updater"]:
        """Collect gradients and update on exit, with one collective for each bucket of dense weights."""
        self._rate = rate
        yield self
        self._dense.finish()
        for parameter, gradient in self._dense.gradients.items():
            self._update_block(parameter, ALL, gradient)
        self._dense.clear()
        for parameter in self._parameters:
            parameter.log_decay += math.log(rate.shrink)
            if uses := self._sparse.pop(parameter, None):
                self._update_rows(parameter, *_merged(uses))

    def add_block(self, parameter: Parameter, block: slice, gradient: Tensor) -> None:
        if parameter in self._dense.gradients:
            self._dense.add(parameter, block, gradient)
        else:
            self._update_block(parameter, block, gradient.contiguous())

    def add_rows(self, parameter: Parameter, index: np.ndarray, gradient: Tensor) -> None:
        if parameter.marker is None:
            self._dense.gradients[parameter].index_add_(0, to_device(index, gradient.device), gradient)
        elif len(index):
            self._sparse[parameter].append((index, gradient))

    def _update_block(self, parameter: Parameter, block: slice, gradient: Tensor) -> None:
        shrink = math.exp(parameter.applied_decay(self._rate.shrink) - parameter.applied_decay())
        value = parameter.decay(parameter.value[block], block, shrink)
        self._apply(parameter, value, gradient, [each[block] for each in parameter.moments.values()])

    def _update_rows(self, parameter: Parameter, index: Tensor, gradient: Tensor) -> None:
        assert parameter.marker is not None
        value = parameter.read(index)  # This applies all the deferred decay, including this step's.
        moments = [each.index_select(0, index) for each in parameter.moments.values()]
        self._apply(parameter, value, gradient, moments)
        parameter.value.index_copy_(0, index, value)
        for table, rows in zip(parameter.moments.values(), moments, strict=True):
            table.index_copy_(0, index, rows)
        parameter.marker.index_fill_(0, index, parameter.applied_decay())

    def _apply(self, parameter: Parameter, value: Tensor, gradient: Tensor, moments: list[Tensor]) -> None:
        self._optimizer.apply(self._rate, value, gradient, *moments)
        if parameter.nonnegative:
            value[..., parameter.decayed].clamp_(min=0)


def _merged(uses: list[tuple[np.ndarray, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the distinct positions, and the sum of the gradients on each."""
    index, places = np.unique(np.concatenate([rows for rows, _ in uses]), return_inverse=True)
    gradients = torch.cat([gradient for _, gradient in uses])
    total = gradients.new_zeros(len(index), gradients.shape[1])
    return to_device(index, total.device), total.index_add_(0, to_device(places, total.device), gradients)
