"""These kernels gather rows of a table, and take their weighted sums and dot products.

A bag is a run of entries, from `starts[i]` to `starts[i + 1]`, each of which names a row. Without `starts`,
bag i has entry i alone. A scatter-add is a sum over the bags that `indices.invert` makes, so that each row of
a gradient is written by one thread, in a fixed order.
"""

import numpy as np

from distlm.kernels.language import (
    FLOAT,
    Floats,
    Integers,
    Span,
    Value,
    Variable,
    as_type,
    loop,
    maximum,
    minimum,
    multiply_add,
    spans,
    when,
)
from distlm.kernels.library import kernel

_AHEAD = 10  # A row is fetched from memory while so many before it are added.


def _bag(starts: np.ndarray | None, number: int) -> np.ndarray:
    return np.array([number]) if starts is None else np.arange(starts[number], starts[number + 1])


def _look_up(array: Integers | Floats, at: Value, default: Value) -> Value:
    found = Variable(default)
    with when(array.given):
        found.value = array[at]
    return found.value


def _add_rows(
    out: np.ndarray,
    table: np.ndarray,
    rows: np.ndarray | None,
    starts: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    order: np.ndarray | None = None,
) -> None:
    for number in range(len(out)):
        for entry in _bag(starts, number) if order is None else order[_bag(starts, number)]:
            if (row := entry if rows is None else rows[entry]) >= 0:
                out[number] += table[row] * (1 if weights is None else weights[entry])


@kernel(_add_rows)
def add_rows(
    out: Floats, table: Floats, rows: Integers, starts: Integers, weights: Floats, order: Integers
) -> None:
    """Add to each row of `out` the sum of weights[entry] * table[rows[entry]] over the entries of its bag.

    The bags are runs of `order`, if that is given. Without `rows`, entry i names row i. Negative rows are
    skipped.
    """

    def entry_and_row(at: Value) -> tuple[Value, Value]:
        entry = _look_up(order, at, at)
        return entry, _look_up(rows, entry, entry)

    last = _look_up(starts, out.rows, out.rows) - 1
    for number in loop(0, out.rows):
        for at in loop(_look_up(starts, number, number), _look_up(starts, number + 1, number + 1)):
            table.prefetch_row(maximum(entry_and_row(minimum(at + _AHEAD, last))[1], 0))
            entry, row = entry_and_row(at)
            weight = _look_up(weights, entry, as_type(1, FLOAT))
            with when(row >= 0):
                for span in spans(out.columns):
                    out[number, span] = multiply_add(weight, table[row, span], out[number, span])


def _dot_rows(
    out: np.ndarray,
    vectors: np.ndarray,
    table: np.ndarray,
    rows: np.ndarray | None = None,
    starts: np.ndarray | None = None,
) -> None:
    for number, vector in enumerate(vectors):
        entries = _bag(starts, number)
        out[entries] = table[entries if rows is None else rows[entries]] @ vector


@kernel(_dot_rows)
def dot_rows(out: Floats, vectors: Floats, table: Floats, rows: Integers, starts: Integers) -> None:
    """Set out[entry] to the dot product of table[rows[entry]] with the vector of the entry's bag."""
    lanes = 16  # It is fixed, so that every processor adds in the same order.
    for number in loop(0, vectors.rows):
        for entry in loop(_look_up(starts, number, number), _look_up(starts, number + 1, number + 1)):
            row, total = _look_up(rows, entry, entry), Variable(0, Span(entry, lanes).type)
            for span in spans(vectors.columns, lanes):
                total.value = multiply_add(vectors[number, span], table[row, span], total.value)
            out[entry] = total.value.sum()
