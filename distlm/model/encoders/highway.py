"""This encoder stacks highway layers on the paper's hidden layer (Srivastava et al., 2015).

Each turns a into g * tanh(f + F a) + (1 - g) * a, with the gate g = sigmoid(e + E a - 1).
"""

from torch import nn

from distlm.config.schema import ModelConfig
from distlm.model.encoders import ENCODERS
from distlm.model.encoders.tanh import TanhEncoder
from distlm.model.ops import A, Ops


@ENCODERS.register("highway")
class HighwayEncoder(TanhEncoder):
    def __init__(self, config: ModelConfig, inputs: int | None = None) -> None:
        super().__init__(config, inputs)
        self.transforms, self.gates = (
            nn.ModuleList(nn.Linear(config.hidden, config.hidden) for _ in range(1, config.layers))
            for _ in range(2)
        )

    def hidden(self, ops: Ops[A], x: A) -> A:
        a = super().hidden(ops, x)
        for transform, gate in zip(self.transforms, self.gates, strict=True):
            a = ops.highway(transform, gate, a)  # type: ignore[arg-type]
        return a
