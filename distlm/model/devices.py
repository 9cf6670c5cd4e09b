"""Index arithmetic stays on the host, in NumPy, and only its results go to the device.

A step therefore never has to read anything back, which would stall a GPU.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

_AMPERE = 8, 0

graph_input: ContextVar[Callable[[Tensor, torch.device], Tensor] | None] = ContextVar("input", default=None)
"""This is set while a step is prepared for a CUDA graph, and copies a tensor to the graph's next input."""


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # A copy from pageable memory would wait for the device.
    if upload := graph_input.get():
        return upload(tensor, device)
    return tensor.to(device, non_blocking=True)


def scalar_like(number: float, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Put a number that changes from step to step on the device. A graph would keep a Python number fixed."""
    return to_device(torch.tensor(number, dtype=dtype or like.dtype).numpy(), like.device)


def fixed_size(values: np.ndarray, most: int, fill: float | None = None) -> np.ndarray:
    """For a graph, whose shapes are fixed, extend a list that is not empty with `fill` or its last value."""
    if graph_input.get() is None or not len(values):
        return values
    return np.concatenate([values, np.full(most - len(values), values[-1] if fill is None else fill)])


def gpu_fault(precision: str) -> str | None:
    """Return why this process cannot train on its GPUs, as the rest of a sentence about its machine."""
    if torch.version.cuda is None and torch.version.hip is None:
        return (
            f"has torch {torch.__version__}, a build for CPUs only; install one for CUDA, or set device=cpu"
        )
    if not torch.cuda.is_available():
        return "has no GPU that torch can use; check its driver with nvidia-smi, or set device=cpu"
    for index in range(torch.cuda.device_count()):
        if precision == "bfloat16" and torch.cuda.get_device_capability(index) < _AMPERE:
            name = torch.cuda.get_device_name(index)
            return f"has a {name}, and bfloat16 needs Ampere or later; set softmax.precision=float32"
    return None


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Make torch flush denormals to 0. Very unlikely words produce them, and they slow many CPUs 100-fold."""
    before = sys.float_info.min / 2 == 0  # torch has no call that reads the flag.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)
