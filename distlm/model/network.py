"""The paper's network, whole and in plain torch.

    x = (C[w(t-1)], ..., C[w(t-n+1)])
    a = tanh(d + H x)
    y = b + U a + W x

Each further layer turns a into g * tanh(f + F a) + (1 - g) * a, with g = sigmoid(e + E a - 1). Tied features
are narrower or wider than (a, x), so a matrix takes it to their width.

`Network` has plain features. It is what the sharded trainer must agree with, and what the baselines train.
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
    return config.features if config.tied else _unprojected_width(config)


def _unprojected_width(config: ModelConfig) -> int:
    return config.hidden + (config.order - 1) * config.features * config.direct


def hidden_weights(config: ModelConfig) -> int:
    with torch.device("meta"):
        return sum(each.numel() for each in Hidden(config).parameters())


class Hidden(nn.Module):
    """From a context's features x to the state that the output layer reads: a, x or both."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        inputs = (config.order - 1) * config.features
        self.layer = nn.Linear(inputs, config.hidden) if config.hidden else None
        self.transforms, self.gates = (
            nn.ModuleList(nn.Linear(config.hidden, config.hidden) for _ in range(1, config.layers))
            for _ in range(2)
        )
        self.direct, self.width, given = config.direct, state_width(config), _unprojected_width(config)
        self.projection = nn.Identity() if given == self.width else nn.Linear(given, self.width, bias=False)

    def forward(self, x: Tensor, dropout: Dropout = keep_all) -> Tensor:
        """(examples, (order - 1) * features) -> (examples, width)"""
        x = dropout("x", x)
        if self.layer is None:
            return self.projection(x)
        a = self.activate(self.layer, x)
        for transform, gate in zip(self.transforms, self.gates, strict=True):
            a = torch.lerp(a, self.activate(transform, a), torch.sigmoid(gate(a) - 1))
        a = dropout("a", a)
        return self.projection(torch.cat([a, x], dim=1) if self.direct else a)

    def activate(self, layer: nn.Module, x: Tensor) -> Tensor:
        return torch.tanh(layer(x))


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
