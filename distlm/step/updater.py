"""The torch step's updater sums a weight's gradients over its uses and data shards, and updates it once."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from distlm.model.devices import scalar_like
from distlm.model.parameter import ALL, Parameter
from distlm.parallel.mesh import Axis
from distlm.step.buckets import Buckets
from distlm.step.optimizers import Optimizer
from distlm.step.schedule import Rate


class Updater:
    """A step calls `set_rate` and `start`, adds its gradients, and then calls `finish`."""

    def __init__(self, parameters: Sequence[Parameter], optimizer: Optimizer, axis: Axis) -> None:
        self._parameters, self._optimizer = [each for each in parameters if not each.frozen], optimizer
        # A dense gradient that is complete when it arrives is applied at once, while its rows are
        # in the cache. The others wait for the end of the step.
        waiting = [each for each in self._parameters if each.marker is None and (each.tied or axis.size > 1)]
        self._dense = Buckets(waiting[::-1], self._parameters[0].value, axis)
        self._sparse: dict[Parameter, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def set_rate(self, rate: Rate) -> None:
        first = self._parameters[0]  # All parameters have decayed alike.
        before, after = first.applied_decay(), first.applied_decay(rate.shrink)
        self._step = scalar_like(rate.step, first.value, torch.float32)
        self._lr = scalar_like(rate.lr, first.value)
        self._shrink = scalar_like(math.exp(after - before), first.value)
        self._log_decay = scalar_like(after, first.value, torch.float64)

    def start(self) -> None:
        """Forget earlier gradients, including those of an attempt to capture this step that failed."""
        self._dense.clear()
        self._sparse.clear()

    def add_block(self, parameter: Parameter, block: slice, gradient: Tensor) -> None:
        if parameter in self._dense.gradients:
            self._dense.add(parameter, block, gradient)
        else:
            self._update_block(parameter, block, gradient.contiguous())

    def add_rows(self, parameter: Parameter, index: Tensor, gradient: Tensor) -> None:
        if parameter.marker is None:
            self._dense.gradients[parameter].index_add_(0, index, gradient)
        elif len(index):
            self._sparse[parameter].append((index, gradient))

    def finish(self) -> None:
        """Make the updates that had to wait, with one collective for each bucket of dense weights."""
        self._dense.finish()
        for parameter, gradient in self._dense.gradients.items():
            self._update_block(parameter, ALL, gradient)
        for parameter, uses in self._sparse.items():
            self._update_rows(parameter, *map(torch.cat, zip(*uses, strict=True)))

    def _update_block(self, parameter: Parameter, block: slice, gradient: Tensor) -> None:
        value = parameter.decay(parameter.value[block], block, self._shrink)
        self._apply(parameter, value, gradient, [each[block] for each in parameter.moments.values()])

    def _update_rows(self, parameter: Parameter, index: Tensor, gradient: Tensor) -> None:
        """Give every mention of a row the sum of their gradients, so that they all write the same values."""
        assert parameter.marker is not None
        groups = torch.searchsorted(index.sort().values, index)
        gradient = torch.zeros_like(gradient).index_add_(0, groups, gradient).index_select(0, groups)
        value = parameter.read(index, self._log_decay)
        moments = [each.index_select(0, index) for each in parameter.moments.values()]
        self._apply(parameter, value, gradient, moments)
        parameter.value.index_copy_(0, index, value)
        for table, rows in zip(parameter.moments.values(), moments, strict=True):
            table.index_copy_(0, index, rows)
        parameter.marker.index_copy_(0, index, self._log_decay.expand(len(index)))

    def _apply(self, parameter: Parameter, value: Tensor, gradient: Tensor, moments: list[Tensor]) -> None:
        self._optimizer.apply(self._step, self._lr, value, gradient, *moments)
        if parameter.nonnegative:
            value[..., parameter.decayed].clamp_(min=0)
