"""The updater sums a weight's gradients over all its uses and all data shards, then updates it once."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from distlm.network.devices import put_rows, to_device
from distlm.network.parameter import ALL, Parameter
from distlm.parallel.mesh import Axis
from distlm.training.buckets import Buckets
from distlm.training.optimizers import Optimizer
from distlm.training.schedule import Rate


class Updater:
    def __init__(self, parameters: Sequence[Parameter], optimizer: Optimizer, axis: Axis) -> None:
        self._parameters, self._optimizer, self._axis = parameters, optimizer, axis
        parameters = [each for each in parameters if not each.frozen]
        for parameter in parameters:
            parameter.moments = {name: torch.zeros_like(parameter.value) for name in optimizer.moments}
        # A dense gradient that is complete when it arrives is applied at once, while its rows are
        # in the cache. The others wait for the end of the step.
        waiting = [each for each in parameters if each.marker is None and (each.tied or axis.size > 1)]
        self._dense = Buckets(waiting[::-1], parameters[0].value, axis)
        self._sparse: dict[Parameter, list[tuple[np.ndarray, Tensor]]] = defaultdict(list)
        self._rate = Rate(0, 0.0, 1.0)

    @contextmanager
    def step(self, rate: Rate) -> Iterator["Updater"]:
        """Collect gradients and update on exit, with one collective for each dense bucket and each table."""
        self._rate = rate
        yield self
        self._dense.finish()
        for parameter, gradient in self._dense.gradients.items():
            self._update_block(parameter, ALL, gradient)
        self._dense.clear()
        self.defer_decay(rate)
        for parameter in self._parameters:
            if uses := self._sparse.pop(parameter, None):
                index, gradient = _merged(uses)
                self._update_rows(parameter, to_device(index, gradient.device), self._axis.sum(gradient))

    def defer_decay(self, rate: Rate) -> None:
        """Record a step's weight decay, which tables that are updated by row apply when a row is read."""
        for parameter in self._parameters:
            parameter.log_decay += math.log(rate.shrink)

    def add_block(self, parameter: Parameter, block: slice, gradient: Tensor) -> None:
        if parameter in self._dense.gradients:
            self._dense.add(parameter, block, gradient)
        else:
            self._update_block(parameter, block, gradient.contiguous())

    def add_rows(self, parameter: Parameter, index: np.ndarray, gradient: Tensor) -> None:
        if parameter.frozen:
            return
        if parameter.marker is None:
            self._dense.gradients[parameter].index_add_(0, to_device(index, gradient.device), gradient)
        elif len(index):
            self._sparse[parameter].append((index, gradient))

    def _update_block(self, parameter: Parameter, block: slice, gradient: Tensor) -> None:
        value = parameter.decay(parameter.value[block], block, self._rate.shrink)
        self._apply(parameter, value, gradient, [each[block] for each in parameter.moments.values()])

    def _update_rows(self, parameter: Parameter, index: Tensor, gradient: Tensor) -> None:
        assert parameter.marker is not None
        value = parameter.read(index)  # This applies all the deferred decay, including this step's.
        moments = [each.index_select(0, index) for each in parameter.moments.values()]
        self._apply(parameter, value, gradient, moments)
        put_rows(parameter.value, index, value)
        for table, rows in zip(parameter.moments.values(), moments, strict=True):
            put_rows(table, index, rows)
        parameter.marker.index_fill_(0, index, parameter.log_decay)

    def _apply(self, parameter: Parameter, value: Tensor, gradient: Tensor, moments: list[Tensor]) -> None:
        self._optimizer.apply(self._rate, value, gradient, *moments)
        if parameter.nonnegative:
            value[..., parameter.decayed].clamp_(min=0)


def _merged(uses: list[tuple[np.ndarray, Tensor]]) -> tuple[np.ndarray, Tensor]:
    if len(uses) == 1:
        return uses[0]
    index = np.unique(np.concatenate([rows for rows, _ in uses]))
    total = uses[0][1].new_zeros(len(index), uses[0][1].shape[1])
    for rows, gradient in uses:
        total.index_add_(0, to_device(index.searchsorted(rows), total.device), gradient)
    return index, total
