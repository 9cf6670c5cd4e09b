"""On the torch path, `softmax.precision` selects one of these matrix products."""

import torch
from torch import Tensor


def product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """Return left @ right as a new tensor, or add it to `onto`."""
    return left @ right if onto is None else onto.addmm_(left, right)


def bfloat16_product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """Multiply factors that are rounded to bfloat16, and sum in float32. This is faster only on a GPU."""
    if left.is_cuda:
        result = torch.mm(left.bfloat16(), right.bfloat16(), out_dtype=torch.float32)
        return result if onto is None else onto.add_(result)
    return product(left.bfloat16().float(), right.bfloat16().float(), onto)


PRODUCTS = {"float32": product, "bfloat16": bfloat16_product}
