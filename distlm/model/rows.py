"""These functions read a table's rows by slot, under autograd. A negative slot stands for a row of zeros.

Their gradients are sums in a fixed order, which a GPU shares out evenly even if one row is read very often.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad


def gather(table: Tensor, slots: Tensor) -> Tensor:
    return embedding(slots + 1, _below_zeros(table), padding_idx=0)


def mean_rows(table: Tensor, slots: Tensor, firsts: Tensor) -> Tensor:
    """Return the mean of each bag of rows. A bag is a run of slots, and `firsts` has the start of each."""
    return embedding_bag(slots + 1, _below_zeros(table), firsts, mode="mean", padding_idx=0)


def dot_rows(vectors: Tensor, table: Tensor, slots: Tensor, bags: Tensor, firsts: Tensor) -> Tensor:
    """Return each slot's row times the vector of its bag, without copying either for each pair."""
    return _DotRows.apply(vectors, _below_zeros(table), slots + 1, bags, firsts)


def _below_zeros(table: Tensor) -> Tensor:
    return pad(table, (0, 0, 1, 0))


class _DotRows(torch.autograd.Function):
    """The products are the gradient of `embedding_bag` on its weights, and so the reverse holds too."""

    @staticmethod
    def forward(
        ctx: Any, vectors: Tensor, table: Tensor, slots: Tensor, bags: Tensor, firsts: Tensor
    ) -> Tensor:
        ctx.save_for_backward(vectors, table, slots, firsts)
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(
            vectors, table, slots, firsts, bags, 0, 0
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        vectors, table, slots, firsts = ctx.saved_tensors
        with torch.enable_grad():
            table = table.detach().requires_grad_()
            sums = embedding_bag(slots, table, firsts, mode="sum", per_sample_weights=grad, padding_idx=0)
        return sums.detach(), *torch.autograd.grad(sums, table, vectors), None, None, None
