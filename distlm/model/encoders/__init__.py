"""Encoders turn the features of a context into the state that the output layer reads."""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from distlm.config.schema import ModelConfig
from distlm.errors import UserError
from distlm.model.ops import A, Count, Dropout, Ops, TorchOps, Width, keep_all
from distlm.registry import Registry

Inputs = tuple[np.ndarray, tuple[np.ndarray, ...]]
"""These are the word ids for each row of x, and any arrays that `forward` takes after the dropout."""


class Encoder(nn.Module):
    """An encoder is made from a `ModelConfig`, and maps x, (examples, (order - 1) * features), to the states.

    Write `encode`, and it runs both compiled and through torch. Or write `forward` as for any torch module,
    and it runs through torch alone. With `model.tied`, `width` must be `model.features`.
    """

    width: int

    def encode(self, ops: Ops[A], x: A) -> A:
        raise NotImplementedError("an encoder needs either `encode` or `forward`")

    def forward(self, x: Tensor, dropout: Dropout = keep_all, *indices: Tensor) -> Tensor:
        return self.encode(TorchOps(dropout, indices), x)

    @property
    def uses_ops(self) -> bool:
        return type(self).forward is Encoder.forward

    def read(self, contexts: np.ndarray, start_mark: int) -> Inputs:
        """Say which words to look up. An encoder whose examples share words can look each up once."""
        return contexts, ()

    def cost(self, config: ModelConfig) -> tuple[int, int]:
        """Return the numbers that enter the layers for an example, and the multiplications that it takes."""
        if not self.uses_ops:
            return (config.order - 1) * config.features, sum(weight.numel() for weight in self.parameters())
        count = _counted(self, config)
        return count.inputs, count.products


def _counted(encoder: Encoder, config: ModelConfig) -> Count:
    count = Count(encoder, (config.order - 1) * config.features)
    encoder.encode(count, Width(count.inputs)).expect(encoder.width, "the state")
    return count


ENCODERS = Registry[Callable[[ModelConfig], Encoder]]("model.encoder", __name__)


def new_encoder(config: ModelConfig) -> Encoder:
    name = config.encoder or ("highway" if config.layers > 1 else "tanh")
    encoder = ENCODERS[name](config)
    try:
        Width(encoder.width).expect(config.features if config.tied else encoder.width, "the tied state")
        if encoder.uses_ops:
            _counted(encoder, config)
    except (ValueError, TypeError, AttributeError, NotImplementedError) as error:
        cure = "see the rules under 'Adding an encoder' in the manual; `encode` may use only its `ops`"
        raise UserError(f"model.encoder={name} cannot be used ({error}); {cure}") from error
    return encoder
