"""The paper's network, whole and in plain torch.

    x = (C[w(t-1)], ..., C[w(t-n+1)])
    a = tanh(d + H x)
    y = b + U a + W x

`Network` is what the sharded trainer must agree with, and what the baselines train.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from distlm.config.schema import ModelConfig

Dropout = Callable[[str, Tensor], Tensor]
"""Drops entries of the named activation."""


def keep_all(name: str, activation: Tensor) -> Tensor:
    return activation


def state_width(config: ModelConfig) -> int:
    """How many numbers the output layer reads."""
    return config.hidden + (config.order - 1) * config.features * config.direct


class Hidden(nn.Module):
    """From a context's features x to the state that the output layer reads: a, x or both."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        inputs = (config.order - 1) * config.features
        self.layer = nn.Linear(inputs, config.hidden) if config.hidden else None
        self.direct = config.direct
        self.width = state_width(config)

    def forward(self, x: Tensor, dropout: Dropout = keep_all) -> Tensor:
        """(examples, (order - 1) * features) -> (examples, width)"""
        x = dropout("x", x)
        if self.layer is None:
            return x
        a = dropout("a", self.activate(x))
        return torch.cat([a, x], dim=1) if self.direct else a

    def activate(self, x: Tensor) -> Tensor:
        assert self.layer is not None
        return torch.tanh(self.layer(x))


class Network(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.features = nn.Embedding(vocab_size + 1, config.features)  # the last row pads a record's start
        self.hidden = Hidden(config)
        self.output = nn.Linear(self.hidden.width, vocab_size)  # weight (U, W) and bias b

    def states(self, contexts: Tensor, dropout: Dropout = keep_all) -> Tensor:
        """(examples, order - 1) -> (examples, width)"""
        return self.hidden(self.features(contexts).flatten(1), dropout)

    def forward(self, contexts: Tensor, dropout: Dropout = keep_all) -> Tensor:
        """(examples, order - 1) -> logits (examples, V)"""
        return self.output(self.states(contexts, dropout))
