"""Dropout depends only on the seed, the step and an example's index in the batch, so that layouts agree."""

import numpy as np
import torch
from torch import Tensor

from distlm import randomness
from distlm.kernels.dropout import LEVELS
from distlm.model.devices import to_device
from distlm.model.ops import Dropout, keep_all


def dropout_threshold(rate: float) -> int:
    """Return the least draw that keeps an activation."""
    return round(rate * LEVELS)


def dropout_key(seed: int, step: int, name: str) -> randomness.Key:
    return seed, "dropout", step, name


class SeededDropout:
    def __init__(self, rate: float, seed: int, device: torch.device) -> None:
        self._threshold, self._seed, self._device = dropout_threshold(rate), seed, device
        self._activations: list[tuple[str, int]] = []

    def prepare(self, step: int, examples: range) -> Dropout:
        """Draw a step's masks ahead of the encoder, for the names and widths that it has asked for before."""

        def draw(name: str, width: int) -> Tensor:
            draws = randomness.bits(dropout_key(self._seed, step, name), examples, width, np.uint16)
            return to_device(draws >= self._threshold, self._device)

        def drop(name: str, activation: Tensor) -> Tensor:
            if (key := (name, activation.shape[1])) not in kept:
                self._activations.append(key)
                kept[key] = draw(*key)
            return activation * kept[key].to(activation.dtype).mul_(LEVELS / (LEVELS - self._threshold))

        kept = {key: draw(*key) for key in self._activations}
        return drop if self._threshold else keep_all
