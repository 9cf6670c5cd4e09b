"""These kernels exponentiate logits safely: the highest logit so far is always subtracted first."""

import numpy as np

from distlm.kernels.language import (
    FLOAT,
    Floats,
    Integers,
    Variable,
    exp,
    intrinsic,
    loop,
    maximum,
    select,
    spans,
    when,
)
from distlm.kernels.library import kernel

NO_LOGIT = -1e30
"""This logit has no weight. Unlike minus infinity, it may be subtracted from itself."""


def _exponentiate(logits: np.ndarray, sums: np.ndarray) -> None:
    shift = np.maximum(sums[-1], logits.max(0))
    sums[:-1] *= np.exp(sums[-1] - shift)
    logits[...] = np.exp(logits - shift)
    sums[-2] += logits.sum(0)
    sums[-1] = shift


@kernel(_exponentiate)
def exponentiate(logits: Floats, sums: Floats) -> None:
    """Take one step of a softmax that runs down the columns, a tile of logits at a time.

    The last row of `sums` is each column's shift, and the rows above it are sums that are weighted by
    exp(logit - shift). The shift is raised to the highest logit, and the sums are rescaled to match. Then
    each logit becomes exp(logit - shift), and is added to the last of the sums.
    """
    for span in spans(logits.columns, 32):
        before = sums[sums.rows - 1, span]
        highest, total = Variable(before), Variable(0, span.type)
        for row in loop(0, logits.rows):
            highest.value = maximum(logits[row, span], highest.value)
        sums[sums.rows - 1, span] = shift = highest.value
        rescale = exp(before - shift)
        for row in loop(0, sums.rows - 1):
            sums[row, span] *= rescale
        for row in loop(0, logits.rows):
            logits[row, span] = power = exp(logits[row, span] - shift)
            total.value += power
        sums[sums.rows - 2, span] += total.value


def _exclude(logits: np.ndarray, rows: np.ndarray) -> None:
    logits[np.arange(len(logits))[:, None] == rows] = NO_LOGIT


@kernel(_exclude)
def exclude(logits: Floats, rows: Integers) -> None:
    """Remove one row's logit from each column, unless that row's number is negative."""
    for column in loop(0, logits.columns):
        row = rows[column]
        with when(row >= 0):
            logits[row, column] = NO_LOGIT


def _ragged_cross_entropy(
    logits: np.ndarray, losses: np.ndarray, starts: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> None:
    for example in np.flatnonzero(np.diff(starts)):
        run = logits[starts[example] : starts[example + 1]]
        log_probs = run - np.logaddexp.reduce(run)
        losses[example] -= log_probs[targets[example]]
        run[...] = (np.exp(log_probs) - (np.arange(len(run)) == targets[example])) * weights[example]


@kernel(_ragged_cross_entropy)
def ragged_cross_entropy(
    logits: Floats, losses: Floats, starts: Integers, targets: Integers, weights: Floats
) -> None:
    """Take a softmax over each example's run of logits, within which its target is counted.

    The loss is added to `losses`, and the logits are replaced by the gradient of the weighted loss.
    """
    for example in loop(0, losses.columns):
        first, stop = starts[example], starts[example + 1]
        with when(first < stop):
            target, highest, total = first + targets[example], Variable(logits[first]), Variable(0, FLOAT)
            for at in loop(first, stop):
                highest.value = maximum(logits[at], highest.value)
            margin = highest.value - logits[target]
            for at in loop(first, stop):
                logits[at] = power = exp(logits[at] - highest.value)
                total.value += power
            losses[example] += intrinsic("log", total.value) + margin
            weight = weights[example]
            scale = weight / total.value
            for at in loop(first, stop):
                logits[at] = logits[at] * scale - select(at.equals(target), weight, 0)


def _add_own_terms(
    sums: np.ndarray, drawn: np.ndarray, logits: np.ndarray, rows: np.ndarray, starts: np.ndarray
) -> None:
    for example in range(sums.shape[1]):
        own = slice(*starts[example : example + 2])
        shift = logits[own].max(initial=sums[1, example])
        total = sums[0, example] * np.exp(sums[1, example] - shift) + np.exp(logits[own] - shift).sum()
        sums[:, example] = total, shift
        drawn[rows[own][rows[own] >= 0], example] = NO_LOGIT


@kernel(_add_own_terms)
def add_own_terms(sums: Floats, drawn: Floats, logits: Floats, rows: Integers, starts: Integers) -> None:
    """Add each example's run of logits to its sum and shift, and remove any rows of theirs from `drawn`."""
    for example in loop(0, sums.columns):
        first, stop = starts[example], starts[example + 1]
        shift = Variable(sums[1, example])
        for at in loop(first, stop):
            shift.value = maximum(logits[at], shift.value)
            with when(rows[at] >= 0):
                drawn[rows[at], example] = NO_LOGIT
        total = Variable(sums[0, example] * exp(sums[1, example] - shift.value))
        for at in loop(first, stop):
            total.value += exp(logits[at] - shift.value)
        sums[0, example], sums[1, example] = total.value, shift.value


def _own_gradients(logits: np.ndarray, shifts: np.ndarray, factors: np.ndarray, starts: np.ndarray) -> None:
    sizes, own = np.diff(starts), slice(starts[0], starts[-1])
    logits[own] = np.exp(logits[own] - shifts.repeat(sizes)) * factors.repeat(sizes)


@kernel(_own_gradients)
def own_gradients(logits: Floats, shifts: Floats, factors: Floats, starts: Integers) -> None:
    """Replace each example's run of logits with exp(logit - its shift) times its factor."""
    for example in loop(0, shifts.columns):
        for at in loop(starts[example], starts[example + 1]):
            logits[at] = exp(logits[at] - shifts[example]) * factors[example]
