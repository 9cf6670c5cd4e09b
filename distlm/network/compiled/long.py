"""The long encoder is written here as kernel calls: its averages, and the way from them to the state."""

from collections.abc import Callable

import numpy as np

from distlm.kernels.averages import summarise, summarise_backward
from distlm.kernels.elementwise import copy, plus_product, times
from distlm.kernels.rows import dot_rows
from distlm.kernels.scratch import Scratch
from distlm.network.compiled.encoder import AddProduct, Backward, CompiledEncoder, Masks
from distlm.network.encoders.long import LongEncoder

_ONE = np.ones((1, 1), np.float32)


class CompiledAverages:
    def __init__(self, encoder: LongEncoder, context: int) -> None:
        self._encoder, self._context = encoder, context
        self._gates = encoder.word_gates.weight.detach().numpy()
        self._log_rates = encoder.log_rates.detach().numpy()
        self.inputs = (encoder.window + len(self._gates)) * encoder.width

    def forward(
        self, x: np.ndarray, words: np.ndarray, runs: np.ndarray, scratch: Scratch
    ) -> Callable[[np.ndarray, np.ndarray, AddProduct], None]:
        """Write a block's x. The result takes the gradient on x, and the place for that on the words."""
        count, longest = len(self._gates), self._context + len(x)
        weights, learned = scratch.take(count * len(x), longest), (self._gates, self._log_rates)
        summarise(x, weights, words, *learned, runs, scratch.take(1, longest)[0])

        def backward(grad_x: np.ndarray, grad_words: np.ndarray, add: AddProduct) -> None:
            grad_gates, grad_rates = scratch.take(*self._gates.shape), scratch.take(1, count)
            copy(grad_gates, 0.0)
            copy(grad_rates, 0.0)
            room = scratch.take(longest, words.shape[1] + 1)
            summarise_backward(
                grad_words, grad_gates, grad_rates[0], grad_x, x, weights, words, *learned, runs, room
            )
            add(self._encoder.word_gates.weight, np.eye(count, dtype=np.float32), grad_gates)
            add(self._encoder.log_rates, _ONE, grad_rates)

        return backward


class CompiledLongEncoder(CompiledEncoder):
    """This takes the x that `CompiledAverages` has made, and leaves it unchanged."""

    def __init__(self, encoder: LongEncoder) -> None:
        super().__init__(encoder)
        self._shares, self._window = self._layers[encoder.shares], encoder.window

    def forward(
        self, states: np.ndarray, x: np.ndarray, scratch: Scratch, masks: Masks = lambda name, width: None
    ) -> Backward:
        first, projection, (size, width) = self._first, self._projection, states.shape
        assert first and projection
        columns = [slice(at, at + width) for at in range(self._window * width, x.shape[1], width)]
        if (x_mask := masks("x", x.shape[1])) is not None:
            times(kept := scratch.take(*x.shape), x, x_mask)
        else:
            kept = x
        a = scratch.take(size, self._hidden)
        hidden_backward = self._forward_hidden(a, kept, scratch, masks("a", self._hidden))
        projection.forward(states, a)
        shares = self._shares.forward(scratch.take(size, len(columns)), a)
        for number, average in enumerate(columns):
            plus_product(states, states, x[:, average], shares[:, number, None])
        if (state_mask := masks("state", width)) is not None:
            times(states, states, state_mask)

        def backward(grad_states: np.ndarray, grad_x: np.ndarray, add: AddProduct) -> None:
            if state_mask is not None:
                times(grad_states, grad_states, state_mask)
            grad_a, grad_shares = scratch.take(*a.shape), scratch.take(*shares.shape)
            for number, average in enumerate(columns):
                dot_rows(grad_shares[:, number], grad_states, x[:, average])
            projection.backward(grad_a, None, grad_states, a, add)
            self._shares.backward(grad_a, grad_a, grad_shares, a, add)
            first.backward(grad_x, None, hidden_backward(grad_a, add), kept, add)
            if x_mask is not None:
                times(grad_x, grad_x, x_mask)
            for number, average in enumerate(columns):
                plus_product(grad_x[:, average], grad_x[:, average], grad_states, shares[:, number, None])

        return backward
