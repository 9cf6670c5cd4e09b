"""These kernels make a far-seeing encoder's input from runs of words, and pass its gradient back to them.

`runs` is what `FarEncoder.runs` gives for a block of examples: their firsts, lasts and sizes, and then the
ages of their single words. A row of x holds the features of those words, with zeros for a negative age, and
then its averages. `weights` has a row for each average of each example, with a column for each word of a run.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distlm.kernels.language import (
    FLOAT,
    Floats,
    Integers,
    Span,
    Value,
    Variable,
    exp,
    loop,
    maximum,
    multiply_add,
    select,
    spans,
    when,
)
from distlm.kernels.library import kernel
from distlm.kernels.products import multiply
from distlm.kernels.softmax import NO_LOGIT

TOTAL_WEIGHT = 3.0
"""An average's weights add up to this, which makes it about as long as one word's features."""

_LANES = 16  # It is fixed, so that every processor adds in the same order.


class _Run(NamedTuple):
    example: Value
    size: Value
    first: Value
    words: Value


def _each_run(runs: Integers) -> Iterator[_Run]:
    for example in loop(0, runs.columns):
        size, first = runs[2, example], runs[0, example]
        with when(size > 0):
            yield _Run(example, size, first, runs[1, example] + size - first)


def _listed(runs: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Yield the examples and the words of each run."""
    for example in np.flatnonzero(runs[2]):
        first, last, size = runs[:3, example]
        yield slice(example, example + size), slice(first, last + size)


def _dot(left: Floats, right: Floats) -> Value:
    total = Variable(0, Span(left.columns, _LANES).type)
    for span in spans(left.columns, _LANES):
        total.value = multiply_add(left[span], right[span], total.value)
    return total.value.sum()


def _read_runs(words: np.ndarray, table: np.ndarray, slots: np.ndarray, runs: np.ndarray, adds: int) -> None:
    for _, own in _listed(runs):
        rows = np.where(slots[own, None] >= 0, table[slots[own], : words.shape[1]], 0)
        words[own] = rows + (words[own] if adds else 0)


@kernel(_read_runs)
def read_runs(words: Floats, table: Floats, slots: Integers, runs: Integers, adds: Integers) -> None:
    """Set each word of the runs to table[slots[word]], or add that to it. A negative slot gives zeros."""
    is_added = adds[0] > 0
    for run in _each_run(runs):
        for word in loop(run.first, run.first + run.words):
            slot = slots[word]
            with when((slot >= 0) | ~is_added):
                for span in spans(words.columns):
                    row = select(slot >= 0, table[maximum(slot, 0), span], 0)
                    words[word, span] = row + select(is_added, words[word, span], 0)


def _summarise(
    x: np.ndarray,
    weights: np.ndarray,
    words: np.ndarray,
    gates: np.ndarray,
    log_rates: np.ndarray,
    runs: np.ndarray,
    scratch: np.ndarray,
) -> None:
    for examples, own in _listed(runs):
        places, (firsts, lasts) = np.arange(own.start, own.stop), runs[:2, examples, None]
        parts = [words[lasts[:, 0] - ages.clip(0)] * (ages >= 0)[:, None] for ages in runs[3:, examples]]
        for number, (gate, log_rate) in enumerate(zip(gates, log_rates, strict=True)):
            scratch[: len(places)] = words[own] @ gate
            scores = scratch[: len(places)] - np.exp(log_rate) * (lasts - places)
            scores = np.where((places >= firsts) & (places <= lasts), scores, -np.inf)
            powers = np.exp(scores - scores.max(1, keepdims=True))
            band = weights[number * len(x) :][examples, : len(places)]
            band[...] = TOTAL_WEIGHT * powers / powers.sum(1, keepdims=True)
            parts.append(band @ words[own])
        x[examples] = np.hstack(parts)


@kernel(_summarise)
def summarise(
    x: Floats,
    weights: Floats,
    words: Floats,
    gates: Floats,
    log_rates: Floats,
    runs: Integers,
    scratch: Floats,
) -> None:
    """Write x and the averages' weights. `scratch` is a vector as long as a row of `weights`.

    An example's sums run over its own context in order, so its bits do not depend on its run.
    """
    width, singles = words.columns, runs.rows - 3
    for run in _each_run(runs):
        for example in loop(run.example, run.example + run.size):
            for single in loop(0, singles):
                out, age = x.part(example, 1, single * width), runs[3 + single, example]
                word = runs[1, example] - maximum(age, 0)
                for span in spans(width):
                    out[span] = select(age >= 0, words[word, span], 0)

        for number in loop(0, gates.rows):
            for at in loop(0, run.words):
                scratch[at] = _dot(words.part(run.first + at, 1), gates.part(number, 1))
            band = weights.part(number * x.rows + run.example, run.size, 0, run.words)
            for at in loop(0, run.size):
                start = runs[0, run.example + at] - run.first
                length = runs[1, run.example + at] - run.first - start + 1
                for span in spans(run.words):
                    band[at, span] = 0
                _weigh(band.part(at, 1, start, length), scratch.part(0, 1, start), exp(log_rates[number]))
            out = x.part(run.example, run.size, (singles + number) * width, width)
            multiply.emit_call(out, band, words.part(run.first, run.words))


def _weigh(out: Floats, gates: Floats, rate: Value) -> None:
    """Take the softmax of the gates less the rate times the ages, for one context."""
    kind = Span(rate, _LANES).type
    highest, total = Variable(NO_LOGIT, kind), Variable(0, kind)
    for span in spans(out.columns, _LANES):
        ages = span.distances(out.columns - 1).convert("sitofp", FLOAT)
        out[span] = scores = select(span.below(out.columns), gates[span] - rate * ages, NO_LOGIT)
        highest.value = maximum(scores, highest.value)
    shift = highest.value.max()
    for span in spans(out.columns, _LANES):
        out[span] = powers = exp(select(span.below(out.columns), out[span] - shift, NO_LOGIT))
        total.value += powers
    scale = TOTAL_WEIGHT / total.value.sum()
    for span in spans(out.columns, _LANES):
        out[span] *= scale


def _summarise_backward(
    grad_words: np.ndarray,
    grad_gates: np.ndarray,
    grad_log_rates: np.ndarray,
    grad_x: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    words: np.ndarray,
    gates: np.ndarray,
    log_rates: np.ndarray,
    runs: np.ndarray,
    scratch: np.ndarray,
) -> None:
    width, singles = words.shape[1], len(runs) - 3
    for examples, own in _listed(runs):
        places, lasts = np.arange(own.start, own.stop), runs[1, examples]
        grad_parts, grad_words[own] = np.split(grad_x[examples], singles + len(gates), 1), 0
        for ages, part in zip(runs[3:, examples], grad_parts, strict=False):
            np.add.at(grad_words, (lasts - ages)[ages >= 0], part[ages >= 0])
        for number, grad_average in enumerate(grad_parts[singles:]):
            band = weights[number * len(x) :][examples, : len(places)]
            mean = (grad_average * x[examples, (singles + number) * width :][:, :width]).sum(1) / TOTAL_WEIGHT
            grad_scores = band * (grad_average @ words[own].T - mean[:, None])
            grad_gate = grad_scores.sum(0)
            scratch[: len(places)] = band.T @ np.column_stack([grad_average, mean])
            grad_words[own] += band.T @ grad_average + np.outer(grad_gate, gates[number])
            grad_gates[number] += grad_gate @ words[own]
            grad_log_rates[number] += np.exp(log_rates[number]) * grad_gate @ (places - own.stop)


@kernel(_summarise_backward)
def summarise_backward(
    grad_words: Floats,
    grad_gates: Floats,
    grad_log_rates: Floats,
    grad_x: Floats,
    x: Floats,
    weights: Floats,
    words: Floats,
    gates: Floats,
    log_rates: Floats,
    runs: Integers,
    scratch: Floats,
) -> None:
    """Write the gradient on the runs' words, and add to those on the gates and the rates.

    No gradient on the weights is formed. A score is a word's own term plus an example's, and the softmax
    ignores the latter, so only the sum of the scores' gradients over the examples is needed. That follows
    from the gradient on the word itself. `scratch` has a row for each word of a run, with one more column.
    """
    width, singles = words.columns, runs.rows - 3
    for run in _each_run(runs):
        own, grad_own = (each.part(run.first, run.words) for each in (words, grad_words))
        for at in loop(0, run.words):
            for span in spans(width):
                grad_own[at, span] = 0
        for example in loop(run.example, run.example + run.size):
            for single in loop(0, singles):
                part, age = grad_x.part(example, 1, single * width), runs[3 + single, example]
                with when(age >= 0):
                    word = runs[1, example] - age
                    for span in spans(width):
                        grad_words[word, span] += part[span]

        for number in loop(0, gates.rows):
            band = weights.part(number * x.rows + run.example, run.size, 0, run.words)
            average, grad_average = (
                each.part(run.example, run.size, (singles + number) * width, width) for each in (x, grad_x)
            )
            multiply.emit_call(scratch.part(0, run.words, 0, width), band.transposed(), grad_average)
            for at in loop(0, run.words):
                scratch[at, width] = 0
            for row in loop(0, run.size):
                mean = _dot(average.part(row, 1), grad_average.part(row, 1)) / TOTAL_WEIGHT
                first, last = (runs[end, run.example + row] - run.first for end in (0, 1))
                for at in loop(first, last + 1):
                    scratch[at, width] += mean * band[row, at]

            grad_rate = Variable(0, FLOAT)
            for at in loop(0, run.words):
                grad_gate = _dot(own.part(at, 1), scratch.part(at, 1)) - scratch[at, width]
                grad_rate.value += grad_gate * (at - run.words).convert("sitofp", FLOAT)
                for span in spans(width):
                    grad_own[at, span] += multiply_add(grad_gate, gates[number, span], scratch[at, span])
                    before = grad_gates[number, span]
                    grad_gates[number, span] = multiply_add(grad_gate, own[at, span], before)
            grad_log_rates[number] += exp(log_rates[number]) * grad_rate.value
