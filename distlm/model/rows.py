"""These functions read a table's rows by slot, under autograd. A negative slot stands for a row of zeros.

Their gradients are sums in a fixed order, which a GPU shares out evenly even if one row is read very often.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

_SPARE_ROWS = 1024


def gather(table: Tensor, slots: Tensor) -> Tensor:
    return _Gather.apply(table, slots)


def mean_rows(table: Tensor, slots: Tensor, firsts: Tensor) -> Tensor:
    """Return the mean of each bag of rows. A bag is a run of slots, and `firsts` has the start of each."""
    return embedding_bag(slots + 1, _below_zeros(table), firsts, mode="mean", padding_idx=0)


def dot_rows(vectors: Tensor, table: Tensor, slots: Tensor, bags: Tensor, firsts: Tensor) -> Tensor:
    """Return each slot's row times the vector of its bag, without copying either for each pair."""
    return _DotRows.apply(vectors, _below_zeros(table), slots + 1, bags, firsts)


def _below_zeros(table: Tensor) -> Tensor:
    return pad(table, (0, 0, 1, 0))


def _sum_by_slot(gradient: Tensor, slots: Tensor, rows: int) -> Tensor:
    """A GPU sums the last stage of each row on one thread, so negative slots go to many spare rows."""
    spare = rows + torch.arange(slots.numel(), device=slots.device).view_as(slots) % _SPARE_ROWS
    return torch.ops.aten.embedding_dense_backward(
        gradient, slots.where(slots >= 0, spare), rows + min(slots.numel(), _SPARE_ROWS), -1, False
    )[:rows]


# As an operator of its own, the sum is kept from `torch.compile`, which would walk each row's terms singly.
torch.library.define("distlm::sum_by_slot", "(Tensor gradient, Tensor slots, SymInt rows) -> Tensor")
torch.library.impl("distlm::sum_by_slot", "default", _sum_by_slot)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        ctx.rows = table.shape[0]
        return embedding(slots + 1, _below_zeros(table))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.distlm.sum_by_slot(grad, *ctx.saved_tensors, ctx.rows), None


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
