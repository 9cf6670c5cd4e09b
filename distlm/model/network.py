"""The paper's network, whole and in plain torch.

    x = (C[w(t-1)], ..., C[w(t-n+1)])
    a = tanh(d + H x)
    y = b + U a + W x

The sharded trainer uses `Hidden` as it is. `Network` is what that trainer must agree with.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from distlm.config.schema import ModelConfig

Dropout = Callable[[str, Tensor], Tensor]
"""Drops entries of the named activation."""


def keep_all(name: str, activation: Tensor) -> Tensor:
    return activation


class Hidden(nn.Module):
    """From a context's features x to the state that the output layer reads: a, x or both."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        inputs = (config.order - 1) * config.features
        self.layer = nn.Linear(inputs, config.hidden) if config.hidden else None
        self.direct = config.direct
        self.width = config.hidden + inputs * config.direct

    def forward(self, x: Tensor, dropout: Dropout = keep_all) -> Tensor:
        """(examples, (order - 1) * features) -> (examples, width)"""
        x = dropout("x", x)
        if self.layer is None:
            return x
        a = dropout("a", torch.tanh(self.layer(x)))
        return torch.cat([a, x], dim=1) if self.direct else a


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
