"""An encoder is written once, against the operations of `Ops`, and three classes give them their meanings.

`TorchOps` computes them under autograd, `compiled.encoder.TapeOps` records their kernel calls forwards and
backwards, and `Count` adds up their work. Every activation is a matrix with a row for each example.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from distlm.kernels.averages import TOTAL_WEIGHT
from distlm.kernels.elementwise import NORM_EPSILON
from distlm.model.contexts import LONGEST_RUN
from distlm.model.devices import product
from distlm.model.rows import gather

A = TypeVar("A")

Dropout = Callable[[str, Tensor], Tensor]
"""A dropout zeroes entries of an (examples, width) activation, whose name selects the random stream."""


def keep_all(name: str, activation: Tensor) -> Tensor:
    return activation


class Averaging(Protocol):
    """These are the sizes and the weights of the averages that `encoders.far` describes."""

    context: int
    window: int
    induction: int
    word_gates: nn.Linear
    log_rates: nn.Parameter


class Ops(Protocol[A]):
    """The last two are only for the encoders that see far, whose `read` gives them their runs of words."""

    def linear(self, layer: nn.Linear, x: A) -> A:
        """Return x times the layer's weight, plus its bias."""

    def tanh(self, x: A) -> A:
        """Return tanh(x)."""

    def relu_squared(self, x: A) -> A:
        """Return max(x, 0) squared."""

    def norm(self, x: A) -> A:
        """Divide each row by its root mean square."""

    def add(self, left: A, right: A) -> A:
        """Return the sum of two activations of one width."""

    def join(self, left: A, right: A) -> A:
        """Put two activations side by side."""

    def dropout(self, name: str, x: A) -> A:
        """Apply `model.dropout` in training. The name selects the random stream."""

    def highway(self, transform: nn.Linear, gate: nn.Linear, a: A) -> A:
        """Return a + g * (tanh(transform(a)) - a), where g = sigmoid(gate(a) - 1)."""

    def add_ngrams(self, a: A) -> A:
        """Add each example's rows of `model.ngram_rows`, if there are any. They are `model.hidden` wide."""

    def window_and_averages(self, averaging: Averaging, words: A) -> A:
        """Turn the features of the runs' words into each example's single words, and then its averages."""

    def add_averages(self, state: A, shares: A, x: A) -> A:
        """Add to the state each of the last vectors in x, times its column of `shares`."""


class TorchOps(Ops[Tensor]):
    """`indices` are the arrays of the encoder's `read`."""

    def __init__(self, dropout: Dropout, indices: Sequence[Tensor], ngrams: Tensor | None) -> None:
        self._dropout, self._indices, self._ngrams = dropout, indices, ngrams

    def linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        sums = product(x, layer.weight.T)
        return sums if layer.bias is None else sums + layer.bias

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def relu_squared(self, x: Tensor) -> Tensor:
        return x.relu().square()

    def norm(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(1, keepdim=True) + NORM_EPSILON).rsqrt()

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], 1)

    def dropout(self, name: str, x: Tensor) -> Tensor:
        return self._dropout(name, x)

    def highway(self, transform: nn.Linear, gate: nn.Linear, a: Tensor) -> Tensor:
        return torch.lerp(a, self.linear(transform, a).tanh(), (self.linear(gate, a) - 1).sigmoid())

    def add_ngrams(self, a: Tensor) -> Tensor:
        return a if self._ngrams is None else a + self._ngrams

    def window_and_averages(self, averaging: Averaging, words: Tensor) -> Tensor:
        """A tile's examples are summed in one product with a band matrix."""
        singles, lengths, places = self._indices
        (count, length), device = lengths.shape, words.device
        tiles = words.unflatten(0, (count, averaging.context - 1 + length))  # (tiles, words, features)
        ages = ages_in_tiles(torch.arange(length, device=device), length, averaging.context)
        gates = self.linear(averaging.word_gates, words).unflatten(0, tiles.shape[:2]).mT[:, None]
        rates = averaging.log_rates.exp()[:, None]
        scores = gates - rates * ages[:, None]  # (tiles, places, averages, words)
        is_outside = (ages < 0) | (ages >= lengths[:, :, None])
        weights = scores.masked_fill(is_outside[:, :, None], -torch.inf).softmax(3)
        averages = product(weights.flatten(1, 2), tiles).unflatten(1, weights.shape[1:3]).flatten(0, 1)
        averages = TOTAL_WEIGHT * gather(averages.flatten(1), places)
        return torch.cat([gather(words, singles).flatten(1), averages], 1)

    def add_averages(self, state: Tensor, shares: Tensor, x: Tensor) -> Tensor:
        averages = x.unflatten(1, (-1, state.shape[1]))[:, -shares.shape[1] :]
        return state + (shares[:, :, None] * averages).sum(1)


def ages_in_tiles(places: Tensor, length: int, context: int) -> Tensor:
    """Return the age of each of a tile's words, for the example at each place. Later words are negative."""
    return (places % length)[:, None] - torch.arange(1 - context, length, device=places.device)


@dataclass(frozen=True)
class Width:
    """This is all that a count knows of an activation. It has no arithmetic, so only `Ops` can use it."""

    columns: int

    def expect(self, columns: int, what: str) -> "Width":
        if self.columns != columns:
            raise ValueError(f"{what} is {self.columns} wide, and should be {columns}")
        return self


class Count(Ops[Width]):
    """A count also refuses what the tape would get wrong, because kernels check nothing."""

    def __init__(self, encoder: nn.Module, inputs: int) -> None:
        self._own = {layer for layer in encoder.modules() if type(layer) is nn.Linear}
        self.inputs = inputs
        """So many numbers enter the layers for an example."""
        self.products = 0
        """An example takes so many multiplications on the way up."""
        self.ngram_widths: set[int] = set()

    def linear(self, layer: nn.Linear, x: Width) -> Width:
        if layer not in self._own or not layer.weight.requires_grad:
            raise ValueError(
                "a layer must be a plain, trained nn.Linear, in an attribute or an nn.ModuleList"
            )
        x.expect(layer.in_features, "the input of a linear layer")
        self.products += sum(weight.numel() for weight in layer.parameters())
        return Width(layer.out_features)

    def tanh(self, x: Width) -> Width:
        return x

    relu_squared = norm = tanh

    def add(self, left: Width, right: Width) -> Width:
        return right.expect(left.columns, "the second term of a sum")

    def join(self, left: Width, right: Width) -> Width:
        return Width(left.columns + right.columns)

    def dropout(self, name: str, x: Width) -> Width:
        return x

    def highway(self, transform: nn.Linear, gate: nn.Linear, a: Width) -> Width:
        for layer in (transform, gate):
            self.linear(layer, a).expect(a.columns, "the output of a highway layer")
        return a

    def add_ngrams(self, a: Width) -> Width:
        self.ngram_widths.add(a.columns)
        return a

    def window_and_averages(self, averaging: Averaging, words: Width) -> Width:
        averages, features = averaging.word_gates.weight.shape
        # The band matrix takes two products for each word, where a weight takes three.
        summed = 2 * (averaging.context + LONGEST_RUN) // 3
        self.products += averages * (features + 1 + summed * features)
        self.inputs = (averaging.window + averaging.induction + averages) * features
        return Width(self.inputs)

    def add_averages(self, state: Width, shares: Width, x: Width) -> Width:
        return state
