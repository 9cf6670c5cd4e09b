"""This module moves arrays to a device, and multiplies them there in the chosen precision."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

_AMPERE = 8, 0


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """Return a tensor on the host that can be copied to the device without waiting for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def to_common_length(values: np.ndarray) -> np.ndarray:
    """Lengthen a list by up to an eighth, by repeating it, so that steps have few different shapes."""
    unit = 2 ** max(len(values).bit_length() - 4, 3)
    return np.resize(values, (-(-len(values) // unit) * unit, *values.shape[1:]))


class _RoundedProduct(torch.autograd.Function):
    """This multiplies factors that are rounded to bfloat16, and sums in float32. Only a GPU gains from it."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left := left.bfloat16(), right := right.bfloat16())
        if not left.is_cuda:
            return left.float() @ right.float()
        return (torch.mm if left.ndim == 2 else torch.bmm)(left, right, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (left, right), grad = ctx.saved_tensors, grad.bfloat16()
        return _RoundedProduct.apply(grad, right.mT), _RoundedProduct.apply(left.mT, grad)


PRODUCTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "float32": torch.matmul,
    "bfloat16": _RoundedProduct.apply,
}
"""On the torch back end, `softmax.precision` selects one of these matrix products."""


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
