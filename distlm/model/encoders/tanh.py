"""This encoder is the paper's hidden layer, a = tanh(d + H x). `model.direct` adds x to the state."""

from torch import nn

from distlm.config.schema import ModelConfig
from distlm.model.encoders import ENCODERS, Encoder
from distlm.model.ops import A, Ops


@ENCODERS.register("tanh")
class TanhEncoder(Encoder):
    """The state is a, x or both. With tied features, a projection maps it to their width if it differs."""

    def __init__(self, config: ModelConfig, inputs: int | None = None) -> None:
        super().__init__()
        inputs = inputs or (config.order - 1) * config.features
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
        return ops.tanh(ops.linear(self.layer, x))
