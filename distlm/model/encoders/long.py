"""This encoder sees far. Beside the last few words, it reads a few averages of all the words in the context.

In average k, the word of age t with the features c has a weight in proportion to exp(g_k c - r_k t). So each
word has a gate that says how much it matters, and each average has its own rate of forgetting. The window and
the averages go through highway layers to give a. The state is P a, plus each average times a share that
depends on a. With tied features, those shares raise the words that have lately been seen.

The state depends on the context alone. A run of consecutive examples is summed in one product with a band
matrix, which only saves work.
"""

import math

import numpy as np
import torch
from torch import nn

from distlm.config.schema import ModelConfig
from distlm.model.contexts import runs_of
from distlm.model.devices import to_common_length
from distlm.model.encoders import ENCODERS, Inputs
from distlm.model.encoders.window import HighwayEncoder
from distlm.model.ops import LONGEST_RUN, A, Ops

_SHORTEST_MEMORY = 3  # At first, the averages forget over from this many words to a third of the context.


@ENCODERS.register("long")
class LongEncoder(HighwayEncoder):
    projection: nn.Linear

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, (config.window + config.averages) * config.features)
        self.context, self.window, self.width = config.order - 1, config.window, config.features
        self.projection = nn.Linear(config.hidden, self.width, bias=False)
        self.word_gates = nn.Linear(config.features, config.averages, bias=False)
        self.shares = nn.Linear(config.hidden, config.averages)
        slowest = -math.log(max(self.context / 3, _SHORTEST_MEMORY))
        self.log_rates = nn.Parameter(torch.linspace(slowest, -math.log(_SHORTEST_MEMORY), config.averages))

    def read(self, contexts: np.ndarray, start_mark: int) -> Inputs:
        """Lay the runs out as rows of equal length, after cutting them to about their average length."""
        size = len(contexts)
        count = int(np.count_nonzero(runs_of(contexts, start_mark, slice(0)).sizes))
        longest = min(max(2 * size // max(count, 1) - 1, 1), LONGEST_RUN)
        words, firsts, lasts, sizes = runs_of(contexts, start_mark, slice(None, None, longest))

        begins, run_of = np.flatnonzero(sizes), np.cumsum(sizes > 0) - 1
        width = (lasts - firsts[begins][run_of]).max(initial=0) + 1
        entries = np.minimum(firsts[begins, None] + np.arange(width), len(words) - 1)
        slots = run_of * longest + np.arange(size) - begins[run_of]
        bounds = np.zeros((2, len(begins) * longest), np.int64)
        bounds[:, slots] = np.stack([firsts, lasts]) - firsts[begins][run_of]
        window = np.maximum(lasts[:, None] - np.arange(self.window), firsts[:, None])
        bounds = bounds.reshape(2, len(begins), 1, longest, 1).swapaxes(0, 1)
        words, entries, bounds = map(to_common_length, (words, entries, bounds))  # Nothing reads the repeats.
        return words[:, None], (window, entries, bounds, slots)

    def encode(self, ops: Ops[A], words: A) -> A:
        x = ops.window_and_averages(self, words)
        a = ops.dropout("a", self.hidden(ops, ops.dropout("x", x)))
        shares = ops.linear(self.shares, a)
        return ops.dropout("state", ops.add_averages(ops.linear(self.projection, a), shares, x))
