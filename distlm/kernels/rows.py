"""These kernels take weighted sums and dot products of a table's rows, and list the rows in linear time.

A bag is a run of entries, from `starts[i]` to `starts[i + 1]`, each of which names a row. Without `starts`,
bag i has entry i alone. A scatter-add is a sum over the bags that `invert` makes, so that each row of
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

SUM_LANES = 16
"""A sum along a row has so many lanes on every processor, so that they all add in the same order."""

_AHEAD = 10  # A row is fetched from memory while so many before it are added.


def _bag(starts: np.ndarray | None, number: int) -> np.ndarray:
    return np.array([number]) if starts is None else np.arange(starts[number], starts[number + 1])


def look_up(array: Integers | Floats, at: Value, default: Value) -> Value:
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
        entry = look_up(order, at, at)
        return entry, look_up(rows, entry, entry)

    last = look_up(starts, out.rows, out.rows) - 1
    for number in loop(0, out.rows):
        for at in loop(look_up(starts, number, number), look_up(starts, number + 1, number + 1)):
            table.prefetch_row(maximum(entry_and_row(minimum(at + _AHEAD, last))[1], 0))
            entry, row = entry_and_row(at)
            weight = look_up(weights, entry, as_type(1, FLOAT))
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
    for number in loop(0, vectors.rows):
        for entry in loop(look_up(starts, number, number), look_up(starts, number + 1, number + 1)):
            row, total = look_up(rows, entry, entry), Variable(0, Span(entry, SUM_LANES).type)
            for span in spans(vectors.columns, SUM_LANES):
                total.value = multiply_add(vectors[number, span], table[row, span], total.value)
            out[entry] = total.value.sum()


def _number_distinct(
    numbers: np.ndarray, distinct: np.ndarray, count: np.ndarray, keys: np.ndarray, seen: np.ndarray
) -> None:
    for at, key in enumerate(keys):
        if key >= 0 and not seen[key]:
            distinct[count[0]] = key
            seen[key] = count[0] = count[0] + 1
        numbers[at] = seen[key] - 1 if key >= 0 else -1


@kernel(_number_distinct)
def number_distinct(
    numbers: Integers, distinct: Integers, count: Integers, keys: Integers, seen: Integers
) -> None:
    """Add the new keys to a list of `count` distinct ones, and give each key its number in that list.

    A negative key gets -1. For every possible key, `seen` holds its number plus 1, or 0 if it has none.
    """
    found = Variable(count[0])
    for at in loop(0, keys.columns):
        key, numbers[at] = keys[at], -1
        with when(key >= 0):
            with when(seen[key].equals(0)):
                distinct[found.value] = key
                seen[key] = found.value = found.value + 1
            numbers[at] = seen[key] - 1
    count[0] = found.value


def _invert(starts: np.ndarray, order: np.ndarray, keys: np.ndarray) -> None:
    entries = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
    starts[...], order[: len(entries)] = keys[entries].searchsorted(np.arange(len(starts))), entries


@kernel(_invert)
def invert(starts: Integers, order: Integers, keys: Integers) -> None:
    """Sort positions by key, so that order[starts[k] : starts[k + 1]] are those with the key k.

    Negative keys are left out, and the others must be below len(starts) - 1.
    """
    for key in loop(0, starts.columns):
        starts[key] = 0
    for at in loop(0, keys.columns):
        with when(keys[at] >= 0):
            starts[keys[at]] += 1
    end = Variable(0)
    for key in loop(0, starts.columns):
        starts[key] = end.value = end.value + starts[key]
    for back in loop(0, keys.columns):  # Filling each run from its end leaves `starts` at its start.
        at = keys.columns - 1 - back
        key = keys[at]
        with when(key >= 0):
            starts[key] = place = starts[key] - 1
            order[place] = at
