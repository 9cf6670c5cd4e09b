"""Encoders turn the features of a context into the state that the output layer reads."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from distlm.config.schema import ModelConfig
from distlm.errors import UserError
from distlm.forks import shared_state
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
        return self.encode(TorchOps(dropout, indices, None), x)

    def states(self, x: Tensor, dropout: Dropout, indices: Sequence[Tensor], ngrams: Tensor | None) -> Tensor:
        """Run in torch. `ngrams` has each example's sum of hashed rows, which only `encode` can use."""
        if ngrams is None:
            return self(x, dropout, *indices)
        return self.encode(TorchOps(dropout, indices, ngrams), x)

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


def _try_forward(make: Callable[[ModelConfig], Encoder], config: ModelConfig) -> None:
    """Run a plain torch module on four examples, and then on two of them, which must give the same states."""
    with shared_state, torch.device("cpu"), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        encoder, features = make(config), torch.randn(5, config.features)

        def states(examples: int) -> Tensor:
            words, indices = encoder.read(np.arange(examples)[:, None].repeat(config.order - 1, 1), 4)
            return encoder(features[words].flatten(1), keep_all, *map(torch.from_numpy, indices))

        if (found := states(4)).shape != (4, encoder.width):
            raise ValueError(f"4 examples' states have the shape {tuple(found.shape)}, not 4 by its width")
        if not torch.allclose(found[:2], states(2), atol=1e-4):
            raise ValueError("a state depends on chance or on other examples, as in nn.Dropout or BatchNorm")
    if not all(weight.requires_grad for weight in encoder.parameters()):
        raise ValueError("a parameter does not require a gradient")


ENCODERS = Registry[Callable[[ModelConfig], Encoder]]("model.encoder", __name__)


def register_encoder(name: str) -> Callable[[type[Encoder]], object]:
    """Decorate a subclass of `Encoder`, so that `model.encoder=NAME` selects it."""
    return ENCODERS.register(name)


def new_encoder(config: ModelConfig) -> Encoder:
    name = config.encoder or ("highway" if config.layers > 1 else "tanh")
    encoder = ENCODERS[name](config)
    try:
        Width(encoder.width).expect(config.features if config.tied else encoder.width, "the tied state")
        if not encoder.uses_ops:
            _try_forward(ENCODERS[name], config)
        widths = _counted(encoder, config).ngram_widths if encoder.uses_ops else set()
        if config.ngram_rows and widths != {config.hidden}:
            raise ValueError("model.ngram_rows needs `add_ngrams`, on an activation of model.hidden numbers")
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        cure = "see the rules under 'Adding an encoder' in the manual; `encode` may use only its `ops`"
        raise UserError(f"model.encoder={name} cannot be used ({error}); {cure}") from error
    return encoder
