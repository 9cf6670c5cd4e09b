"""Matrix products go to the library that is fastest on this processor.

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


def product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """Return left @ right as a new contiguous tensor, or add it to `onto`."""
    if left.dtype == torch.float32 and left.is_cpu and _prefers_onednn() and left.numel() and right.numel():
        # With gaps between its rows, the right factor would go to a reference kernel, 1,000 times slower.
        weight = right.T if right.is_contiguous() else right.T.contiguous()
        result = torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")
        return result if onto is None else onto.add_(result)
    return left @ right if onto is None else onto.addmm_(left, right)


def bfloat16_product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """Multiply factors that are rounded to bfloat16, and sum in float32. This is faster only on a GPU."""
    if left.is_cuda:
        result = torch.mm(left.bfloat16(), right.bfloat16(), out_dtype=torch.float32)
        return result if onto is None else onto.add_(result)
    return product(left.bfloat16().float(), right.bfloat16().float(), onto)


PRODUCTS = {"float32": product, "bfloat16": bfloat16_product}
