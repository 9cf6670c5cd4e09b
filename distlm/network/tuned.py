"""The tanh layer runs on the fastest kernels here, as it is a third of a step under the sampled softmax."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distlm.network.products import product


class _TanhLayer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # tanh(u) = 2 sigmoid(2 u) - 1, and torch's sigmoid is several times as fast as its tanh.
        a = product(x, (2 * weight).T).add_(bias, alpha=2).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(x, weight, a)
        return a

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, a = context.saved_tensors
        grad_u = torch.ops.aten.tanh_backward(grad_outputs[0].contiguous(), a)
        return product(grad_u, weight), product(grad_u.T, x), grad_u.sum(0)


def fast_tanh_layer(layer: nn.Module, x: Tensor) -> Tensor:
    return _TanhLayer.apply(x, layer.weight, layer.bias)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Flush denormals to 0. Very unlikely words produce them, and they slow many CPUs 100-fold."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
