"""This module moves arrays to a device, and multiplies them there in the chosen precision."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_AMPERE, _ALIGNMENT = (8, 0), 8
_TIMED_SIDES, _TIMED_SECONDS = {"cpu": 1024, "cuda": 8192}, 0.3


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """Return a tensor on the host that can be copied to the device without waiting for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def computing_in(precision: str, device: torch.device) -> torch.autocast:
    """Within this scope, matrix products take `softmax.precision`. Weights and all else stay as they are.

    A CPU without instructions for bfloat16 keeps to float32, since it would be up to 60 times as slow.
    """
    is_wanted = precision == "bfloat16" or (precision == "auto" and device.type == "cuda")
    is_on = is_wanted and _has_bfloat16(_kind(device))
    return torch.autocast(_kind(device), torch.bfloat16, is_on, cache_enabled=False)  # A graph has no cache.


def product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices, or stacks of them, in the scope's precision. The result has the type of `left`."""
    if not torch.is_autocast_enabled(_kind(left.device)):
        return left @ right
    return (_aligned(left) @ _aligned(right))[..., : left.shape[-2], : right.shape[-1]].to(left.dtype)


def _aligned(matrix: Tensor) -> Tensor:
    """Round a matrix, and pad it with zeros to the sides that tensor cores need."""
    if matrix.stride(-2) == 1 < matrix.stride(-1):  # Padding would otherwise transpose it in memory.
        return _aligned(matrix.mT).mT
    rows, columns = (-side % _ALIGNMENT for side in matrix.shape[-2:])
    return pad(matrix.bfloat16(), (0, columns, 0, rows)) if rows or columns else matrix.bfloat16()


def _kind(device: torch.device) -> str:
    return "cuda" if device.type == "cuda" else "cpu"


def _has_bfloat16(kind: str) -> bool:
    if kind == "cuda":
        return torch.cuda.get_device_capability() >= _AMPERE
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def product_rate(device: str, precision: str) -> float:
    """Time the product of two large matrices, and return its operations a second."""
    square = torch.rand(side := _TIMED_SIDES[device], side, device=device)
    with computing_in(precision, square.device):
        square = square.to((square[:1] @ square).dtype)
    return 2 * side**3 * calls_a_second(lambda: (square @ square)[0, 0].item())


def calls_a_second(function: Callable[[], object]) -> float:
    function()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _TIMED_SECONDS:
        function()
        count += 1
    return count / elapsed


def gpu_fault(precision: str = "auto") -> str | None:
    """Return why this process cannot use its GPU, as the rest of a sentence about its machine."""
    if torch.version.cuda is None and torch.version.hip is None:
        return (
            f"has torch {torch.__version__}, a build for CPUs only; install one for CUDA, or set device=cpu"
        )
    if not torch.cuda.is_available():
        return "has no GPU that torch can use; check its driver with nvidia-smi, or set device=cpu"
    name, (major, minor) = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    built = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built, default=0):
        cure = "install a build for an earlier version of CUDA, or set device=cpu"
        return f"has a {name}, which is too old for torch {torch.__version__}; {cure}"
    if precision == "bfloat16" and not _has_bfloat16("cuda"):
        return f"has a {name}, and bfloat16 needs Ampere or later; drop softmax.precision"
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
