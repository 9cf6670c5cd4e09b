"""Index arithmetic stays on the host, in NumPy, and only its results go to the device.

A step therefore never has to read anything back, which would stall a GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # A copy from pageable memory would wait for the device.
    return tensor.to(device, non_blocking=True)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Make torch flush denormals to 0. Very unlikely words produce them, and they slow many CPUs 100-fold."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
