"""An update rule turns a gradient into the direction of descent. Each group of parameters has its own.

Under every rule, the step then decays the weights, and moves them by the rate times the direction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distlm.config.schema import OptimizerConfig
from distlm.kernels.update import BETAS, EPSILON, adam
from distlm.model.parameter import Parameter
from distlm.step.schedule import Rate


class Rule:
    """This is plain gradient descent, which the other rules extend."""

    sees_rows = True
    """Such a rule can be given any rows of a parameter. Any other needs a whole matrix, and no kernel."""

    def new_moments(self, value: Tensor) -> dict[str, Tensor]:
        """Return what the rule keeps for a parameter, by stored name. Each has a row for each of its rows."""
        return {}

    def corrections(self, step: int) -> tuple[float, float]:
        """Return a step's factor on the rate, and one more number, which the methods below are given."""
        return 1, 1

    def direct(self, gradient: Tensor, correction: Tensor, *moments: Tensor) -> None:
        """Update the moments, and overwrite the gradient with the direction."""

    def direct_by_kernel(
        self, gradient: np.ndarray, correction: np.ndarray, rows: np.ndarray | None, *moments: np.ndarray
    ) -> None:
        """Do the same with kernels, for the moments at the positions in `rows`, or else for all of them."""


class Adam(Rule):
    """Bias correction follows the run's step, also for a row that few steps have touched."""

    def new_moments(self, value: Tensor) -> dict[str, Tensor]:
        return {"mean": torch.zeros_like(value), "square": torch.zeros_like(value)}

    def corrections(self, step: int) -> tuple[float, float]:
        return 1 / (1 - BETAS[0] ** step), 1 / math.sqrt(1 - BETAS[1] ** step)

    def direct(self, gradient: Tensor, correction: Tensor, *moments: Tensor) -> None:
        mean, square = moments
        mean.lerp_(gradient, 1 - BETAS[0])
        square.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        torch.div(mean, square.sqrt().mul_(correction).add_(EPSILON), out=gradient)

    def direct_by_kernel(
        self, gradient: np.ndarray, correction: np.ndarray, rows: np.ndarray | None, *moments: np.ndarray
    ) -> None:
        adam(gradient, *moments, correction, rows)


@dataclass(eq=False)
class Group:
    rule: Rule
    parameters: Sequence[Parameter]
    scale: float = 1.0
    """The group's rate is the schedule's times this. Weight decay is the same in every group."""

    def factors(self, rate: Rate) -> np.ndarray:
        """Return the step's corrected rate, and the rule's own correction."""
        on_rate, own = self.rule.corrections(rate.step)
        return np.array([rate.lr * self.scale * on_rate, own])


def groups_of(config: OptimizerConfig, parameters: Sequence[Parameter]) -> list[Group]:
    """Divide the parameters that are trained into groups."""
    return [Group(Adam() if config.name == "adamw" else Rule(), parameters)]
