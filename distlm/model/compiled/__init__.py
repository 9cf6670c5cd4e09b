"""These modules compute the network with kernels. The torch modules beside them define what they compute."""

from contextvars import ContextVar

import torch
from torch import Tensor

forward_threads: ContextVar[int | None] = ContextVar("forward_threads", default=None)
"""Scoring runs on this many threads. Where it is not set, it takes as many as torch may use."""


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32
