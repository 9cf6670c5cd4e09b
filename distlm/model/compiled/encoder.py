"""An encoder's operations are kernel calls here, and its backward pass is derived from its forward one."""

from collections.abc import Callable
from typing import Protocol, Self

import numpy as np
from torch import Tensor, nn

from distlm.kernels import elementwise as kernels
from distlm.kernels.averages import summarise, summarise_backward
from distlm.kernels.products import multiply, transpose
from distlm.kernels.rows import dot_rows
from distlm.kernels.scratch import Scratch, blocks, padded
from distlm.kernels.tape import Tape
from distlm.model.compiled import has_kernels
from distlm.model.encoders import Encoder
from distlm.model.encoders.far import FarEncoder
from distlm.model.ops import Averaging, Ops

_PACKED_ROWS = 32

Masks = Callable[[str, int], np.ndarray | None]
"""This returns a block's dropout mask for the activation of a name and width, or None to keep all of it."""


class AddProduct(Protocol):
    def __call__(self, weight: Tensor, left: np.ndarray, right: np.ndarray) -> None:
        """Add left @ right to the gradient on a weight."""


Backward = Callable[[np.ndarray, AddProduct], None]
"""This passes on the gradient on a result, which it may overwrite."""


def is_compiled(encoder: Encoder) -> bool:
    """Return whether an encoder can be recorded. The tape looks up words in only the two built-in ways."""
    reads_as_built_in = type(encoder).read in (Encoder.read, FarEncoder.read)
    return encoder.uses_ops and reads_as_built_in and all(map(has_kernels, encoder.parameters()))


class Activation:
    """An activation's value is never overwritten, so an encoder may use it any number of times.

    `grad` is where its gradient must go, if that matters. Otherwise it takes over the first that it receives.
    """

    def __init__(self, value: np.ndarray, grad: np.ndarray | None = None) -> None:
        self.value, self.grad, self.has_grad = value, grad, False

    def receive(self, grad: np.ndarray, factor: np.ndarray | float | None = None) -> None:
        """Add grad * factor to the gradient. The caller gives `grad` up."""
        if self.grad is None:
            self.grad = grad
        if self.has_grad:
            kernels.plus_product(self.grad, self.grad, grad, 1.0 if factor is None else factor)
        elif factor is not None or self.grad is not grad:
            kernels.times(self.grad, grad, 1.0 if factor is None else factor)
        self.has_grad = True


class CompiledEncoder:
    """Each linear layer multiplies by copies of its weight that are laid out for the product."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        layers = [layer for layer in encoder.modules() if isinstance(layer, nn.Linear)]
        self.for_forward = {layer: padded(layer.in_features, layer.out_features) for layer in layers}
        self.for_backward = {layer: padded(layer.out_features, layer.in_features) for layer in layers}

    def record_packing(self, tape: Tape, training: bool) -> None:
        """Record the tasks that must run after the weights change, and before `forward`."""
        for layer, transposed in self.for_forward.items():
            weight = _array(layer.weight)
            for rows in blocks(len(weight), _PACKED_ROWS, 16):
                with tape.task():
                    transpose(transposed[:, rows], weight[rows])
                    if training:
                        kernels.copy(self.for_backward[layer][rows], weight[rows])

    def packed(self) -> Self:
        """Lay the weights out once, for forward passes during which they do not change."""
        self.record_packing(tape := Tape(), training=False)
        tape.run(1)
        return self

    def forward(
        self,
        states: np.ndarray,
        x: Activation,
        scratch: Scratch,
        masks: Masks = lambda name, width: None,
        runs: np.ndarray | None = None,
        ngrams: Activation | None = None,
    ) -> Backward:
        """Write the states of a block. The result makes the calls that take their gradient to `x.grad`."""
        ops = TapeOps(self, len(states), scratch, masks, runs, ngrams)
        result = self._encoder.encode(ops, x)
        kernels.copy(states, result.value)

        def backward(grad_states: np.ndarray, add: AddProduct) -> None:
            result.receive(grad_states)
            for activation, pass_back in reversed(ops.made):
                if activation.grad is not None:
                    pass_back(activation.grad, add)

        return backward


class TapeOps(Ops[Activation]):
    """Each operation calls its kernels on a block of examples, and leaves its backward pass in `made`."""

    def __init__(
        self,
        weights: CompiledEncoder,
        size: int,
        scratch: Scratch,
        masks: Masks,
        runs: np.ndarray | None,
        ngrams: Activation | None,
    ) -> None:
        self._weights, self._size, self._scratch = weights, size, scratch
        self._masks, self._runs, self._ngrams = masks, runs, ngrams
        self.made: list[tuple[Activation, Backward]] = []

    def _new(self, width: int) -> np.ndarray:
        return self._scratch.take(self._size, width)

    def _result(self, value: np.ndarray, backward: Backward) -> Activation:
        self.made.append((result := Activation(value), backward))
        return result

    def linear(self, layer: nn.Linear, x: Activation) -> Activation:
        y, bias = self._new(layer.out_features), None if layer.bias is None else _array(layer.bias)
        multiply(y, x.value, self._weights.for_forward[layer], bias)

        def backward(grad: np.ndarray, add: AddProduct) -> None:
            if x.grad is None:
                x.grad = self._new(layer.in_features)
            multiply(x.grad, grad, self._weights.for_backward[layer], x.grad if x.has_grad else None)
            x.has_grad = True
            add(layer.weight, grad.T, x.value)
            if bias is not None:
                add(layer.bias, np.ones((1, self._size), np.float32), grad)

        return self._result(y, backward)

    def tanh(self, x: Activation) -> Activation:
        kernels.tanh(y := self._new(x.value.shape[1]), x.value)

        def backward(grad: np.ndarray, add: AddProduct) -> None:
            kernels.tanh_backward(grad, grad, y)
            x.receive(grad)

        return self._result(y, backward)

    def relu_squared(self, x: Activation) -> Activation:
        kernels.relu_squared(y := self._new(x.value.shape[1]), x.value)

        def backward(grad: np.ndarray, add: AddProduct) -> None:
            kernels.relu_squared_backward(grad, grad, x.value)
            x.receive(grad)

        return self._result(y, backward)

    def norm(self, x: Activation) -> Activation:
        width, scale = x.value.shape[1], self._new(1)
        dot_rows(scale[:, 0], x.value, x.value)
        kernels.norm_scale(scale, scale, width)
        kernels.times(y := self._new(width), x.value, scale)

        def backward(grad: np.ndarray, add: AddProduct) -> None:
            dot_rows((along_y := self._new(1))[:, 0], grad, y)
            kernels.times(along_y, along_y, -1 / width)
            kernels.plus_product(grad, grad, y, along_y)
            x.receive(grad, scale)

        return self._result(y, backward)

    def add(self, left: Activation, right: Activation) -> Activation:
        kernels.plus_product(y := self._new(left.value.shape[1]), left.value, right.value, 1.0)

        def backward(grad: np.ndarray, add: AddProduct) -> None:
            kernels.copy(again := self._new(y.shape[1]), grad)
            left.receive(grad)
            right.receive(again)

        return self._result(y, backward)

    def join(self, left: Activation, right: Activation) -> Activation:
        middle = left.value.shape[1]
        y = self._new(middle + right.value.shape[1])
        kernels.copy(y[:, :middle], left.value)
        kernels.copy(y[:, middle:], right.value)

        def backward(grad: np.ndarray, add: AddProduct) -> None:
            left.receive(grad[:, :middle])
            right.receive(grad[:, middle:])

        return self._result(y, backward)

    def dropout(self, name: str, x: Activation) -> Activation:
        if (mask := self._masks(name, x.value.shape[1])) is None:
            return x
        kernels.times(y := self._new(mask.shape[1]), x.value, mask)
        return self._result(y, lambda grad, add: x.receive(grad, mask))

    def highway(self, transform: nn.Linear, gate: nn.Linear, a: Activation) -> Activation:
        # Nothing else sees these two, so their room serves for t and g, and then for their own gradients.
        g, t, y = self.linear(gate, a), self.linear(transform, a), self._new(a.value.shape[1])
        kernels.highway(y, t.value, g.value, a.value, t.value, g.value)

        def backward(grad: np.ndarray, add: AddProduct) -> None:
            kernels.highway_backward(grad, t.value, g.value, grad, a.value, t.value, g.value)
            a.receive(grad)
            t.receive(t.value)
            g.receive(g.value)

        return self._result(y, backward)

    def add_ngrams(self, a: Activation) -> Activation:
        return self.add(a, self._ngrams) if self._ngrams else a

    def window_and_averages(self, averaging: Averaging, words: Activation) -> Activation:
        gates, log_rates = _array(averaging.word_gates.weight), _array(averaging.log_rates)
        (count, features), longest = gates.shape, averaging.context + self._size
        x = self._new((averaging.window + averaging.induction + count) * features)
        shared = x, self._scratch.take(count * self._size, longest), words.value, gates, log_rates, self._runs
        summarise(*shared, self._scratch.take(1, longest)[0])

        def backward(grad: np.ndarray, add: AddProduct) -> None:
            grad_gates, grad_rates = self._scratch.take(count, features), self._scratch.take(1, count)
            kernels.copy(grad_gates, 0.0)
            kernels.copy(grad_rates, 0.0)
            room = self._scratch.take(longest, features + 1)
            summarise_backward(words.grad, grad_gates, grad_rates[0], grad, *shared, room)
            add(averaging.word_gates.weight, np.eye(count, dtype=np.float32), grad_gates)
            add(averaging.log_rates, np.ones((1, 1), np.float32), grad_rates)

        return self._result(x, backward)

    def add_averages(self, state: Activation, shares: Activation, x: Activation) -> Activation:
        count, width, inputs = (each.value.shape[1] for each in (shares, state, x))
        averages = [slice(at, at + width) for at in range(inputs - count * width, inputs, width)]
        y = self._new(width)
        for k, average in enumerate(averages):
            kernels.plus_product(y, y if k else state.value, x.value[:, average], shares.value[:, k, None])

        def backward(grad: np.ndarray, add: AddProduct) -> None:
            grad_shares, grad_x = self._new(count), self._new(inputs)
            kernels.copy(grad_x[:, : averages[0].start], 0.0)
            for k, average in enumerate(averages):
                dot_rows(grad_shares[:, k], grad, x.value[:, average])
                kernels.times(grad_x[:, average], grad, shares.value[:, k, None])
            shares.receive(grad_shares)
            x.receive(grad_x)
            state.receive(grad)

        return self._result(y, backward)


def _array(weight: Tensor) -> np.ndarray:
    return weight.detach().numpy()
