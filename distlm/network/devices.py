"""Index arithmetic stays on the host, in NumPy, and only its results go to the device.

A step therefore never has to read anything back, which would stall a GPU.
"""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # A copy from pageable memory would wait for the device.
    return tensor.to(device, non_blocking=True)


def put_rows(table: Tensor, index: Tensor, rows: Tensor) -> None:
    """Set table[index] = rows. A CPU uses NumPy, which copies whole rows where torch copies numbers."""
    if table.is_cpu:
        table.numpy()[index.numpy()] = rows.numpy()
    else:
        table.index_copy_(0, index, rows)
