"""The matrix product that is fastest on this processor.

torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, also part of
torch, uses it, at twice the rate. The choice follows from the hardware and never from a timing, so that a
run repeats bit for bit.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor


@cache
def _prefers_onednn() -> bool:
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    processor = Path("/proc/cpuinfo")
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and processor.exists() and "AuthenticAMD" in processor.read_text()


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, as a new contiguous tensor."""
    if left.dtype == torch.float32 and left.is_cpu and _prefers_onednn() and left.numel() and right.numel():
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right
