"""These encoders read a plain window of words.

The paper's hidden layer is a = tanh(d + H x), and `model.direct` adds x to the state. Highway layers
(Srivastava et al., 2015) can be stacked on it. Each turns a into g * tanh(f + F a) + (1 - g) * a, with the
gate g = sigmoid(e + E a - 1).
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from distlm.config.schema import ModelConfig
from distlm.model.encoders import ENCODERS, Encoder
from distlm.model.ops import A, Ops


@ENCODERS.register("tanh")
class TanhEncoder(Encoder):
    """The state is a, x or both. With tied features, a projection maps it to their width if it differs."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        inputs = (config.order - 1) * config.features
        self.layer = nn.Linear(inputs, config.hidden) if config.hidden else None
        self.direct, width = config.direct, config.hidden + inputs * config.direct
        self.width = config.features if config.tied else width
        self.projection = None if width == self.width else nn.Linear(width, self.width, bias=False)

    def encode(self, ops: Ops[A], x: A) -> A:
        state = x = ops.dropout("x", x)
        if self.layer:
            a = ops.dropout("a", self.hidden(ops, x))
            state = ops.join(a, x) if self.direct else a
        return ops.linear(self.projection, state) if self.projection else state

    def hidden(self, ops: Ops[A], x: A) -> A:
        assert self.layer
        return ops.tanh(ops.add_ngrams(ops.linear(self.layer, x)))


@ENCODERS.register("highway")
class HighwayEncoder(TanhEncoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.transforms, self.gates = highway_layers(config), highway_layers(config)

    def hidden(self, ops: Ops[A], x: A) -> A:
        return through_highways(ops, self.transforms, self.gates, super().hidden(ops, x))


def highway_layers(config: ModelConfig) -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(config.hidden, config.hidden) for _ in range(1, config.layers))


def through_highways(ops: Ops[A], transforms: Iterable[Any], gates: Iterable[Any], a: A) -> A:
    for transform, gate in zip(transforms, gates, strict=True):
        a = ops.highway(transform, gate, a)
    return a
