"""The torch back end draws dropout's masks on its device, with the bits that the kernels and NumPy draw."""

import math

import numpy as np
import torch
from torch import Tensor

from distlm import randomness
from distlm.kernels.dropout import DRAWS, LEVELS, philox, threshold_of
from distlm.model.devices import to_device
from distlm.model.ops import Dropout, keep_all
from distlm.step.back_end import Plan
from distlm.step.shard import Shard

_HALF = 2**32 - 1


class Masks:
    """All of a step's masks are drawn together, side by side, each in whole blocks of the generator."""

    def __init__(self, shard: Shard) -> None:
        self._threshold, self._blocks = threshold_of(shard.config.model.dropout), list[int]()
        self._columns: dict[tuple[str, int], slice] = {}
        if self._threshold:  # A trial finds the activations that the encoder drops.
            model, like = shard.config.model, shard.output.table.value
            words, indices = shard.encoder.read(np.ones((2, model.order - 1), np.int64), shard.order.size)
            x = like.new_zeros(len(words), words.shape[1] * model.features)
            shard.encoder.train()(x, self._note, *(to_device(each, like.device) for each in indices))

    def _note(self, name: str, activation: Tensor) -> Tensor:
        if (key := (name, width := math.prod(activation.shape[1:]))) not in self._columns:
            start = DRAWS * sum(self._blocks)
            self._columns[key] = slice(start, start + width)
            self._blocks.append(math.ceil(width / DRAWS))
        return activation

    def plan(self, plan: Plan) -> list[np.ndarray]:
        """Return the examples' numbers, and each block's key, first counter and step from row to row."""
        streams = [
            (*randomness.philox_key(plan.dropout_key(name)).view(np.int64), np.arange(blocks) + 1, blocks)
            for (name, _), blocks in zip(self._columns, self._blocks, strict=True)
        ]
        if not streams:
            return []
        return [plan.first + np.arange(plan.size), np.hstack([np.broadcast_arrays(*row) for row in streams])]

    def draw(self, examples: Tensor, streams: Tensor) -> Tensor:
        """Say which entries are kept, (examples, columns)."""
        counters = examples[:, None] * streams[3] + streams[2]
        words = philox([counters, *[torch.zeros_like(counters)] * 3], [*streams[:2]], _wide_product)
        draws = [
            (word >> shift & LEVELS - 1) >= self._threshold for word in words for shift in (0, 16, 32, 48)
        ]
        return torch.stack(draws, 2).flatten(1)

    def dropout(self, kept: Tensor | None) -> Dropout:
        if kept is None:
            return keep_all

        def dropped(name: str, activation: Tensor) -> Tensor:
            own = kept[:, self._columns[name, math.prod(activation.shape[1:])]].reshape(activation.shape)
            return activation * own * (LEVELS / (LEVELS - self._threshold))

        return dropped


def _wide_product(word: Tensor, by: int) -> tuple[Tensor, Tensor]:
    """Multiply unsigned numbers of 64 bits, which torch holds as signed ones, half by half."""
    low, high = word & _HALF, word >> 32 & _HALF
    first = high * (by & _HALF) + (low * (by & _HALF) >> 32 & _HALF)
    second = low * (by >> 32) + (first & _HALF)
    return high * (by >> 32) + (first >> 32 & _HALF) + (second >> 32 & _HALF), word * (by - 2**64)
