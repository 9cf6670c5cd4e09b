"""Dropout depends only on the seed, the step and an example's index in the batch, so that layouts agree."""

import numpy as np
from torch import Tensor

from distlm import randomness
from distlm.network.devices import to_device
from distlm.network.encoders import Dropout, keep_all

_LEVELS = 2**16


def seeded_dropout(rate: float, seed: int, step: int, examples: range) -> Dropout:
    threshold = round(rate * _LEVELS)

    def drop(name: str, activation: Tensor) -> Tensor:
        draws = randomness.bits((seed, "dropout", step, name), examples, activation.shape[1], np.uint16)
        kept = to_device(draws >= threshold, activation.device).to(activation.dtype)
        return activation * kept.mul_(_LEVELS / (_LEVELS - threshold))

    return drop if threshold else keep_all
