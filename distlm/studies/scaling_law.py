"""A scaling law predicts the loss from a model's size and its training tokens, and so what suits a budget.

For N parameters and D tokens, it is loss = (E + A / N^alpha + B / D^beta)^gamma. With gamma = 1, that is the
law of Hoffmann et al. (2022). A lower gamma lets a larger model gain more from further tokens, as in that of
Kaplan et al. (2020). Given the exponents, the rest is linear, so the fit searches a grid of them.
"""

import itertools
import math
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distlm.config.values import as_time
from distlm.planning.costs import roughly
from distlm.tables import Row

FEWEST_POINTS, FEWEST_VALUES = 8, 3
SIZE = "network_parameters"

_EXPONENTS = np.geomspace(0.02, 3, 80)
_POWERS, _CLEARLY = (0.5, 0.25, 0.125), 2  # A power must divide the squared error by this much.
_HELD_OUT_SHARE, _MOST_FOLDS = 0.2, 20
_DISTINCT_RATIO = 1.2
_BEYOND = 10  # Advice goes up to this multiple of the longest run's tokens.
_BUDGETS = 0.1, 1, 10  # These are multiples of the longest run's time.


class Law(NamedTuple):
    """The sizes and the tokens are counted in millions."""

    floor: float
    size_factor: float
    size_exponent: float
    token_factor: float
    token_exponent: float
    power: float = 1.0

    def perplexity(self, parameters: Any, tokens: Any) -> Any:
        by_size = self.size_factor * (parameters / 1e6) ** -self.size_exponent
        by_tokens = self.token_factor * (tokens / 1e6) ** -self.token_exponent
        return np.exp(np.minimum((self.floor + by_size + by_tokens) ** self.power, 700))

    def __str__(self) -> str:
        size, tokens = (f"{self[at]:.4g} / {name}^{self[at + 1]:.3f}" for at, name in ((1, "N"), (3, "D")))
        terms = f"{self.floor:.4g} + {size} + {tokens}"
        return f"ln(perplexity) = {terms if self.power == 1 else f'({terms})^{self.power:g}'}"


def fit(parameters: np.ndarray, tokens: np.ndarray, perplexities: np.ndarray) -> Law:
    """Find the law with the least squared error in the loss, among those with no negative term."""
    alpha, beta = (each.ravel() for each in np.meshgrid(_EXPONENTS, _EXPONENTS))
    terms = np.stack(
        np.broadcast_arrays(1.0, (parameters / 1e6) ** -alpha[:, None], (tokens / 1e6) ** -beta[:, None]), 2
    )
    losses, found = np.log(perplexities), []
    # A term that would be negative is left out. A power is of use only if it couples the last two.
    plain = itertools.product([1], *[(1, 0)] * 3)
    for power, *used in (*plain, *itertools.product(_POWERS, (1, 0), [1], [1])):
        # Dividing by the root makes each point's error about its error in the loss.
        columns = terms * used * (losses ** (1 - 1 / power))[:, None]
        normal = columns.transpose(0, 2, 1) @ columns
        normal += np.eye(3) * (1e-12 * normal + (normal == 0))
        factors = np.linalg.solve(normal, (losses @ columns)[..., None])
        errors = np.square((columns @ factors)[..., 0] - losses).sum(1)
        errors[(factors < 0).any((1, 2))] = np.inf
        best, errors = errors.argmin(), errors * power**2 * (1 if power == 1 else _CLEARLY)
        floor, by_size, by_tokens = factors[best, :, 0].tolist()
        law = Law(floor, by_size, float(alpha[best]), by_tokens, float(beta[best]), power)
        found.append((errors[best], law))
    return min(found)[1]


class Advice(NamedTuple):
    """This is the run that the law favours for a budget in training time, within the law's range."""

    budget: float
    cores: int
    settings: list[str]
    seconds: float
    perplexity: float
    is_largest: bool

    def __str__(self) -> str:
        where = f"{as_time(self.budget)} on {self.cores} core{'s' * (self.cores > 1)}"
        line = f"For {where}, expect a perplexity of {self.perplexity:.1f} from: {shlex.join(self.settings)}"
        if abs(self.seconds / self.budget - 1) > 0.1:
            return f"{line}\n  That takes {as_time(self.seconds)}, since the law's range ends there."
        return (
            line + "\n  That is the largest size that was studied, so try a larger one too." * self.is_largest
        )


class Study(NamedTuple):
    law: Law
    points: list[Row]
    held_out_errors: list[float]
    """Each is the relative error in perplexity at a point that was left out of the fit."""
    extrapolation_errors: list[float]
    """These are the errors at the costliest fifth of the points, of a fit to the others."""
    advice: list[Advice]

    def lines(self) -> list[str]:
        held_out, ahead = np.abs(self.held_out_errors), np.abs(self.extrapolation_errors)
        return [
            f"Fitted to {len(self.points)} points, for N million parameters and D million tokens: {self.law}",
            f"At points left out of the fit, it is off by {held_out.mean():.1%} on average, "
            f"and {held_out.max():.1%} at most.",
            f"Fitted without the {len(ahead)} costliest, it misses them by {ahead.mean():.1%} on average.",
            *map(str, self.advice),
        ]

    def as_json(self) -> dict[str, Any]:
        errors = {"held_out_errors": self.held_out_errors, "extrapolation_errors": self.extrapolation_errors}
        return self.law._asdict() | errors | {"advice": [each._asdict() for each in self.advice]}


def study(
    rows: Sequence[Row], settings_of: Callable[[Row], list[str]], corpus: float, budget: float | None
) -> Study | None:
    """Fit the best finished run of each size and length, if there are enough of both."""
    best: dict[tuple[int, int], Row] = {}
    finished = [row for row in rows if row.get("state") == "finished"]
    usable = [row for row in finished if SIZE in row and "valid_perplexity" in row]
    for row in sorted(usable, key=lambda row: row["valid_perplexity"]):
        best.setdefault((row[SIZE], round(math.log(row["tokens"], 1.02))), row)
    points = sorted(best.values(), key=lambda row: row["operations"])
    table = _columns(points, SIZE, "tokens", "valid_perplexity")
    if len(points) < FEWEST_POINTS or min(map(_distinct, table[:2])) < FEWEST_VALUES:
        return None

    def errors(left_out: np.ndarray) -> list[float]:
        parameters, tokens, perplexities = table[:, left_out]
        predicted = fit(*np.delete(table, left_out, 1)).perplexity(parameters, tokens)
        return list(map(float, predicted / perplexities - 1))

    numbers, law = np.arange(len(points)), fit(*table)
    held_out = [each for first in numbers[:_MOST_FOLDS] for each in errors(numbers[first::_MOST_FOLDS])]
    longest = max(row["train_seconds"] for row in points)
    budgets = [budget] if budget else [multiple * longest for multiple in _BUDGETS]
    advice = [_advise(law, points, settings_of, corpus, seconds) for seconds in budgets]
    return Study(law, points, held_out, errors(numbers[-round(_HELD_OUT_SHARE * len(points)) :]), advice)


def _columns(rows: list[Row], *keys: str) -> np.ndarray:
    return np.array([[row[key] for row in rows] for key in keys], float)


def _distinct(values: np.ndarray) -> int:
    """Count the values that lie clearly above the last one counted."""
    count, last = 0, 0.0
    for value in np.sort(values):
        if value >= _DISTINCT_RATIO * last:
            count, last = count + 1, value
    return count


def _advise(
    law: Law, points: list[Row], settings_of: Callable[[Row], list[str]], corpus: float, budget: float
) -> Advice:
    """Choose among the studied sizes. Each is priced by its longest run, as first steps slow a short one.

    The law knows nothing of repeated text, so the advice repeats no more of it than the study did.
    """
    tokens, hours, times = _columns(points, "tokens", "core_hours", "train_seconds")
    cores = max(round(float(np.median(3600 * hours / times))), 1)
    longest = list({row[SIZE]: row for row in sorted(points, key=lambda row: row["tokens"])}.values())
    sizes, lengths, hours = _columns(longest, SIZE, "tokens", "core_hours")
    prices, most = 3600 * hours / cores / lengths, np.clip(corpus, tokens.max(), _BEYOND * tokens.max())
    affordable = np.minimum(budget / prices, most)
    best = law.perplexity(sizes, affordable).argmin()
    length = min(round(roughly(max(affordable[best], tokens.min()))), int(most))
    settings = [*settings_of(longest[best]), f"train.tokens={length}"]
    perplexity, is_largest = float(law.perplexity(sizes[best], length)), bool(sizes[best] == sizes.max())
    return Advice(budget, cores, settings, float(length * prices[best]), perplexity, is_largest)
