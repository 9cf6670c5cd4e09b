"""Dropout depends only on the seed, the step and an example's index in the batch, so that layouts agree."""

import numpy as np
from torch import Tensor

from distlm import randomness
from distlm.kernels.dropout import LEVELS
from distlm.network.devices import to_device
from distlm.network.encoders import Dropout, keep_all


def dropout_threshold(rate: float) -> int:
    """Return the least draw that keeps an activation."""
    return round(rate * LEVELS)


def dropout_key(seed: int, step: int, name: str) -> randomness.Key:
    return seed, "dropout", step, name


def seeded_dropout(rate: float, seed: int, step: int, examples: range) -> Dropout:
    threshold = dropout_threshold(rate)

    def drop(name: str, activation: Tensor) -> Tensor:
        draws = randomness.bits(dropout_key(seed, step, name), examples, activation.shape[1], np.uint16)
        kept = to_device(draws >= threshold, activation.device).to(activation.dtype)
        return activation * kept.mul_(LEVELS / (LEVELS - threshold))

    return drop if threshold else keep_all
