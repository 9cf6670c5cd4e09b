"""An optimiser updates any block of rows. The updater applies weight decay separately."""

from typing import ClassVar, Protocol

import torch
from torch import Tensor

from distlm.kernels.update import BETAS, EPSILON


class Optimizer(Protocol):
    moments: ClassVar[tuple[str, ...]]
    """These name the tensors that it keeps for each weight, which have the weight's shape."""

    def apply(self, step: Tensor, lr: Tensor, value: Tensor, gradient: Tensor, *moments: Tensor) -> None:
        """Update `value` and `moments` in place. All are contiguous."""


class AdamW:
    """Bias correction follows the run's step, also for a row that few steps have touched."""

    moments: ClassVar[tuple[str, ...]] = ("mean", "square")

    def apply(self, step: Tensor, lr: Tensor, value: Tensor, gradient: Tensor, *moments: Tensor) -> None:
        mean, square = moments
        # This is the kernel of torch.optim.Adam(fused=True), whose wrapper costs more than a tile's update.
        torch._fused_adam_(
            [value], [gradient], [mean], [square], [], [step],
            lr=lr, beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip


class Sgd:
    moments: ClassVar[tuple[str, ...]] = ()

    def apply(self, step: Tensor, lr: Tensor, value: Tensor, gradient: Tensor, *moments: Tensor) -> None:
        value.addcmul_(gradient, lr, value=-1)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "sgd": Sgd}
