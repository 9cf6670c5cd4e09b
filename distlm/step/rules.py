"""An update rule turns a gradient into the direction of descent. Each group of parameters has its own.

Under every rule, the step then decays the weights, and moves them by the rate times the direction.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distlm.config.schema import OptimizerConfig
from distlm.kernels.elementwise import NORM_EPSILON, norm_scale, plus_product, times
from distlm.kernels.products import multiply, transpose
from distlm.kernels.rows import dot_rows
from distlm.kernels.scratch import padded
from distlm.kernels.update import BETAS, EPSILON, ROW_BETA, adam, normalise_rows
from distlm.model.features.ngrams import NGRAMS
from distlm.model.parameter import Parameter
from distlm.step.schedule import Rate

_MOMENTUM = 0.9
_NEWTON_SCHULZ, _ROUNDS = (3.4445, -4.775, 2.0315), 5
_LEAST_NORM = 1e-9
_THINNEST_MATRIX = 8  # A thinner one is a few separate vectors, such as gates.
_TABLE_SCALE, _ADAM_SCALE = 1.5, 0.32

Tasks = Callable[[int], Iterator[slice]]
"""This cuts so many rows into slices, and records the body of a `for` loop over them as a task for each."""


class Rule:
    """This is plain gradient descent, which the other rules extend."""

    sees_rows = True
    """Such a rule can be given any rows of a parameter. Any other needs a whole matrix."""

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

    def direct_in_phases(self, gradient: np.ndarray, tasks: Tasks, *moments: np.ndarray) -> Iterator[None]:
        """Do it for a whole matrix on many threads, yielding wherever they must wait for one another."""
        raise NotImplementedError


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


class RowWise(Rule):
    """This keeps one second moment for each row, and no first moment, so a table needs hardly any memory."""

    def new_moments(self, value: Tensor) -> dict[str, Tensor]:
        return {"row_square": value.new_zeros(len(value), 1)}

    def corrections(self, step: int) -> tuple[float, float]:
        return 1, 1 / math.sqrt(1 - ROW_BETA**step)

    def direct(self, gradient: Tensor, correction: Tensor, *moments: Tensor) -> None:
        (square,) = moments
        square.lerp_(gradient.square().mean(1, keepdim=True), 1 - ROW_BETA)
        gradient /= square.sqrt() * correction + EPSILON

    def direct_by_kernel(
        self, gradient: np.ndarray, correction: np.ndarray, rows: np.ndarray | None, *moments: np.ndarray
    ) -> None:
        normalise_rows(gradient, *moments, correction, rows)


class Muon(Rule):
    """The direction is Nesterov's momentum with every singular value brought near 1 (Jordan et al., 2024).

    The matrix is laid out wide and scaled to a norm of 1. Each Newton-Schulz round then turns X into
    a X + (b G + c G G) X, where G = X X'.
    """

    sees_rows = False

    def new_moments(self, value: Tensor) -> dict[str, Tensor]:
        return {"momentum": torch.zeros_like(value)}

    def direct(self, gradient: Tensor, correction: Tensor, *moments: Tensor) -> None:
        (momentum,), (a, b, c) = moments, _NEWTON_SCHULZ
        gradient.lerp_(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        wide = gradient.T if len(gradient) > gradient.shape[1] else gradient
        x = wide * (wide.square().sum() + _LEAST_NORM**2).rsqrt()
        for _ in range(_ROUNDS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        wide.copy_(x * _gain(*gradient.shape))

    def direct_in_phases(self, gradient: np.ndarray, tasks: Tasks, *moments: np.ndarray) -> Iterator[None]:
        (momentum,), (a, b, c), (short, long) = moments, _NEWTON_SCHULZ, sorted(gradient.shape)
        x, x_next, transposed = padded(short, long), padded(short, long), padded(long, short)
        gram, factor, squares = padded(short, short), padded(short, short), padded(len(gradient), 1)
        is_tall = len(gradient) > short
        for rows in tasks(len(gradient)):
            times(gradient[rows], gradient[rows], 1 - _MOMENTUM)
            plus_product(momentum[rows], gradient[rows], momentum[rows], _MOMENTUM)
            plus_product(gradient[rows], gradient[rows], momentum[rows], _MOMENTUM)
            dot_rows(squares[rows, 0], gradient[rows], gradient[rows])
        yield
        for rows in tasks(short):
            multiply(scale := padded(1, 1), np.ones((1, len(squares)), np.float32), squares)
            norm_scale(scale, scale, unit := _LEAST_NORM**2 / NORM_EPSILON)
            times(scale, scale, unit**-0.5)
            if is_tall:
                transpose(x[rows], gradient[:, rows])
            times(x[rows], x[rows] if is_tall else gradient[rows], scale)
            transpose(transposed[:, rows], x[rows])
        yield
        for _ in range(_ROUNDS):
            for rows in tasks(short):
                multiply(gram[rows], x[rows], transposed)
            yield
            for rows in tasks(short):
                multiply(factor[rows], gram[rows], gram)
                times(factor[rows], factor[rows], c)
                plus_product(factor[rows], factor[rows], gram[rows], b)
                times(x_next[rows], x[rows], a)
                multiply(x_next[rows], factor[rows], x, x_next[rows])
                transpose(transposed[:, rows], x_next[rows])
            x, x_next = x_next, x
            yield
        for rows in tasks(len(gradient)):
            times(gradient[rows], (transposed if is_tall else x)[rows], _gain(*gradient.shape))
        yield


def muon_products(shape: Sequence[int]) -> int:
    """Count the multiplications of one matrix's update."""
    short, long = sorted(shape)
    return _ROUNDS * short**2 * (2 * long + short)


def updaters_of(shapes: Sequence[Sequence[int]], workers: int) -> list[int]:
    """Give each matrix to a worker: the costliest first, and each to the worker that has least to do."""
    loads, updaters = [0] * workers, [0] * len(shapes)
    for matrix in sorted(range(len(shapes)), key=lambda at: -muon_products(shapes[at])):
        updaters[matrix] = loads.index(min(loads))
        loads[updaters[matrix]] += muon_products(shapes[matrix])
    return updaters


def is_matrix(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and min(shape) >= _THINNEST_MATRIX


def _gain(outputs: int, inputs: int) -> float:
    """A layer with more outputs than inputs would otherwise move each output less."""
    return math.sqrt(max(outputs / inputs, 1))


@dataclass(eq=False)
class Group:
    rule: Rule
    parameters: Sequence[Parameter]
    scale: float = 1.0
    """The group's rate is the schedule's times this. Weight decay is the same in every group."""
    lasts_an_epoch: bool = False
    """Each epoch clears these parameters, and trains them on a schedule of its own."""

    def factors(self, rate: Rate) -> np.ndarray:
        """Return the step's corrected rate, and the rule's own correction."""
        on_rate, own = self.rule.corrections(rate.step)
        lr = rate.epoch_lr if self.lasts_an_epoch and rate.epoch_lr else rate.lr
        return np.array([lr * self.scale * on_rate, own])


def groups_of(
    config: OptimizerConfig, trained: Sequence[Parameter], of_encoder: Sequence[Parameter]
) -> list[Group]:
    """Divide the parameters that are trained into groups. Those that are not the encoder's are tables."""
    ngrams = [each for each in trained if each.name == NGRAMS]
    tables = [each for each in trained if each not in (*of_encoder, *ngrams)]
    if config.name != "muon":
        rule = Adam() if config.name == "adamw" else Rule()
        return [Group(rule, [*tables, *of_encoder]), Group(rule, ngrams, lasts_an_epoch=True)]
    matrices = [each for each in of_encoder if is_matrix(each.value.shape)]
    return [
        Group(Muon(), matrices),
        Group(Adam(), [each for each in of_encoder if each not in matrices], _ADAM_SCALE),
        Group(RowWise(), tables, _TABLE_SCALE),
        Group(RowWise(), ngrams, lasts_an_epoch=True),
    ]
