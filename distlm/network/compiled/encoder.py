"""The tanh and highway encoders are written here as kernel calls, forwards and backwards.

Every activation is a matrix with a row for each example of a block.
"""

from collections.abc import Callable
from typing import Protocol, Self

import numpy as np
from torch import Tensor, nn

from distlm.kernels.elementwise import copy, highway, highway_backward, tanh, tanh_backward, times
from distlm.kernels.products import multiply, transpose
from distlm.kernels.scratch import Scratch, blocks, padded
from distlm.kernels.tape import Tape
from distlm.network.compiled import has_kernels
from distlm.network.encoders import Encoder
from distlm.network.encoders.highway import HighwayEncoder
from distlm.network.encoders.long import LongEncoder
from distlm.network.encoders.tanh import TanhEncoder

_PACKED_ROWS = 32

Masks = Callable[[str, int], np.ndarray | None]
"""This returns a block's dropout mask for the activation of a name and width, or None to keep all of it."""


class AddProduct(Protocol):
    def __call__(self, weight: Tensor, left: np.ndarray, right: np.ndarray) -> None:
        """Add left @ right to the gradient on a weight."""


Backward = Callable[[np.ndarray, np.ndarray, AddProduct], None]
"""This takes the gradient on the states, which it may overwrite, and the place for the gradient on x."""


def is_compiled(encoder: Encoder) -> bool:
    """Return whether an encoder has kernels. A subclass may compute something else, so it has none."""
    return type(encoder) in (TanhEncoder, HighwayEncoder, LongEncoder) and all(
        map(has_kernels, encoder.parameters())
    )


class _Linear:
    """A linear layer multiplies by copies of its weight that are laid out for the product."""

    def __init__(self, module: nn.Linear) -> None:
        self._module, self._weight = module, module.weight.detach().numpy()
        self._bias = None if module.bias is None else module.bias.detach().numpy()
        self._forward, self._backward = padded(*self._weight.T.shape), padded(*self._weight.shape)

    def record_packing(self, tape: Tape, training: bool) -> None:
        for rows in blocks(len(self._weight), _PACKED_ROWS, 16):
            with tape.task():
                transpose(self._forward[:, rows], self._weight[rows])
                if training:
                    copy(self._backward[rows], self._weight[rows])

    def forward(self, out: np.ndarray, x: np.ndarray) -> np.ndarray:
        multiply(out, x, self._forward, self._bias)
        return out

    def backward(
        self,
        grad_x: np.ndarray,
        start: np.ndarray | None,
        grad_out: np.ndarray,
        x: np.ndarray,
        add: AddProduct,
    ) -> None:
        """Set `grad_x` to `start` plus the gradient through this layer, and pass on those of its weights."""
        multiply(grad_x, grad_out, self._backward, start)
        add(self._module.weight, grad_out.T, x)
        if self._bias is not None:
            add(self._module.bias, np.ones((1, len(x)), np.float32), grad_out)


class CompiledEncoder:
    def __init__(self, encoder: Encoder) -> None:
        assert isinstance(encoder, TanhEncoder)
        self._layers = {each: _Linear(each) for each in encoder.modules() if isinstance(each, nn.Linear)}
        find = self._layers.get
        self._first, self._projection = find(encoder.layer), find(encoder.projection)  # type: ignore[arg-type]
        pairs = zip(getattr(encoder, "transforms", ()), getattr(encoder, "gates", ()), strict=True)
        self._highways = [(self._layers[transform], self._layers[gate]) for transform, gate in pairs]
        self._hidden, self._direct = encoder.layer.out_features if encoder.layer else 0, encoder.direct

    def record_packing(self, tape: Tape, training: bool) -> None:
        """Record the tasks that must run after the weights change, and before `forward`."""
        for layer in self._layers.values():
            layer.record_packing(tape, training)

    def packed(self) -> Self:
        """Lay the weights out once, for forward passes during which they do not change."""
        self.record_packing(tape := Tape(), training=False)
        tape.run(1)
        return self

    def forward(
        self, states: np.ndarray, x: np.ndarray, scratch: Scratch, masks: Masks = lambda name, width: None
    ) -> Backward:
        """Write the states of a block, and overwrite x. The result makes the calls of the backward pass."""
        (size, inputs), hidden = x.shape, self._hidden
        if (x_mask := masks("x", inputs)) is not None:
            times(x, x, x_mask)
        joined = scratch.take(size, hidden + inputs * self._direct) if self._projection else states
        if self._first:
            hidden_backward = self._forward_hidden(joined[:, :hidden], x, scratch, masks("a", hidden))
        if self._direct:
            copy(joined[:, hidden:], x)
        if self._projection:
            self._projection.forward(states, joined)

        def backward(grad_states: np.ndarray, grad_x: np.ndarray, add: AddProduct) -> None:
            grad_joined = grad_states
            if self._projection:
                grad_joined = scratch.take(*joined.shape)
                self._projection.backward(grad_joined, None, grad_states, joined, add)
            grad_direct = grad_joined[:, hidden:] if self._direct else None
            if self._first:
                grad_inner = hidden_backward(grad_joined[:, :hidden], add)
                self._first.backward(grad_x, grad_direct, grad_inner, x, add)
            else:
                copy(grad_x, grad_direct)
            if x_mask is not None:
                times(grad_x, grad_x, x_mask)

        return backward

    def _forward_hidden(
        self, out: np.ndarray, x: np.ndarray, scratch: Scratch, mask: np.ndarray | None
    ) -> Callable[[np.ndarray, AddProduct], np.ndarray]:
        """Write a. The result turns the gradient on it into that on the first layer's input to tanh."""
        assert self._first
        first = a = self._first.forward(scratch.take(*out.shape), x)
        tanh(a, a)
        kept = []
        for transform_layer, gate_layer in self._highways:
            transform, gate = (
                each.forward(scratch.take(*a.shape), a) for each in (transform_layer, gate_layer)
            )
            kept.append((transform_layer, gate_layer, a, transform, gate))
            below, a = a, scratch.take(*a.shape)
            highway(a, transform, gate, below, transform, gate)
        times(out, a, 1.0 if mask is None else mask)

        def backward(grad_a: np.ndarray, add: AddProduct) -> np.ndarray:
            if mask is not None:
                times(grad_a, grad_a, mask)
            for transform_layer, gate_layer, below, transform, gate in reversed(kept):
                highway_backward(grad_a, transform, gate, grad_a, below, transform, gate)
                transform_layer.backward(grad_a, grad_a, transform, below, add)
                gate_layer.backward(grad_a, grad_a, gate, below, add)
            tanh_backward(grad_a, grad_a, first)
            return grad_a

        return backward
