"""These encoders see far. Beside the last few words, they read a few averages of all the context's words.

In average k, the word of age t with the features c has a weight in proportion to exp(g_k c - r_k t). So each
word has a gate that says how much it matters, and each average has its own rate of forgetting. The window and
the averages go through hidden layers to give a. The state is P a, plus each average times a share that
depends on a. With tied features, those shares raise the words that have lately been seen.

With `model.induction`, they also read the word that followed when the last word was last seen, and likewise
for longer phrases (Olsson et al., 2022). Those words get shares too, so a name or a phrase can be completed.

The state depends on the context alone. A run of consecutive examples is summed in one product with a band
matrix, which only saves work.
"""

import math
from typing import cast

import numpy as np
import torch
from torch import nn

from distlm.config.schema import ModelConfig
from distlm.model.contexts import followers_of, runs_of, tiles_of
from distlm.model.encoders import ENCODERS, Encoder, Inputs
from distlm.model.encoders.window import highway_layers, through_highways
from distlm.model.ops import A, Ops

_EXPANSION = 2  # A block's inner layer is this many times as wide as the hidden layer.
_SHORTEST_MEMORY = 3  # At first, the averages forget over from this many words to a third of the context.


class FarEncoder(Encoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.context, self.window, self.width = config.order - 1, config.window, config.features
        self.induction, shared = config.induction, config.induction + config.averages
        self.layer = nn.Linear((config.window + shared) * config.features, config.hidden)
        self.projection = nn.Linear(config.hidden, self.width, bias=False)
        self.word_gates = nn.Linear(config.features, config.averages, bias=False)
        self.shares = nn.Linear(config.hidden, shared)
        slowest = -math.log(max(self.context / 3, _SHORTEST_MEMORY))
        self.log_rates = nn.Parameter(torch.linspace(slowest, -math.log(_SHORTEST_MEMORY), config.averages))

    def runs(
        self, contexts: np.ndarray, start_mark: int, cuts: np.ndarray | slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the runs' words, and a column for each example.

        A column has the other three fields of `Runs`, and then the ages of the words that are read singly.
        """
        words, firsts, lasts, sizes = runs_of(contexts, start_mark, cuts)
        return words, np.vstack([firsts, lasts, sizes, self._ages(contexts, lasts - firsts)])

    def _ages(self, contexts: np.ndarray, oldest: np.ndarray) -> np.ndarray:
        window = np.arange(self.window)[:, None].repeat(len(contexts), 1)
        return np.minimum(np.vstack([window, followers_of(contexts, self.induction)]), oldest)

    def read(self, contexts: np.ndarray, start_mark: int) -> Inputs:
        """Return the tiles' words, and the places among them of the words that are read singly."""
        words, members, places, lengths = tiles_of(contexts, start_mark)
        ages = self._ages(contexts, lengths - 1).T
        nearest = places + (places // members.shape[1] + 1) * (self.context - 1)
        singles = np.ascontiguousarray(np.where(ages < 0, -1, nearest[:, None] - ages))
        return words.reshape(-1, 1), (singles, lengths[members], places)

    def encode(self, ops: Ops[A], words: A) -> A:
        x = ops.window_and_averages(self, words)
        a = ops.dropout("a", self.hidden(ops, ops.add_ngrams(ops.linear(self.layer, ops.dropout("x", x)))))
        shares = ops.linear(self.shares, a)
        return ops.dropout("state", ops.add_averages(ops.linear(self.projection, a), shares, x))

    def hidden(self, ops: Ops[A], a: A) -> A:
        """Take the first layer's sums through the rest of the hidden layers."""
        raise NotImplementedError


@ENCODERS.register("long")
class LongEncoder(FarEncoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.transforms, self.gates = highway_layers(config), highway_layers(config)

    def hidden(self, ops: Ops[A], a: A) -> A:
        return through_highways(ops, self.transforms, self.gates, ops.tanh(a))


@ENCODERS.register("deep")
class DeepEncoder(FarEncoder):
    """Each layer after the first is a pre-norm residual block, which starts by adding nothing."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        blocks, inner = range(1, config.layers), _EXPANSION * config.hidden
        self.ups = nn.ModuleList(nn.Linear(config.hidden, inner, bias=False) for _ in blocks)
        self.downs = nn.ModuleList(nn.Linear(inner, config.hidden, bias=False) for _ in blocks)
        for weight in (*self.downs.parameters(), self.shares.weight):
            nn.init.zeros_(weight)

    def hidden(self, ops: Ops[A], a: A) -> A:
        for number, (up, down) in enumerate(zip(self.ups, self.downs, strict=True)):
            inner = ops.relu_squared(ops.linear(cast(nn.Linear, up), ops.norm(a)))
            a = ops.add(a, ops.dropout(f"block {number}", ops.linear(cast(nn.Linear, down), inner)))
        return ops.norm(a)
