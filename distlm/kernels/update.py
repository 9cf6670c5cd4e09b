"""These kernels read and update the rows of a table, applying the weight decay that each row is owed.

A row is owed the factor exp(log_decay - marker), where its marker is `log_decay` as it was at the row's last
update. Only the first `decayed` columns decay, towards the anchor if there is one. `rows` holds the rows'
positions, of which the negative ones are skipped. Without `rows`, every row is taken in order.
"""

from collections.abc import Iterator

import numpy as np

from distlm.kernels.language import (
    FLOAT,
    Doubles,
    Floats,
    Integers,
    Span,
    Value,
    Variable,
    branch,
    intrinsic,
    loop,
    maximum,
    minimum,
    multiply_add,
    select,
    spans,
    when,
)
from distlm.kernels.library import kernel
from distlm.kernels.rows import SUM_LANES, look_up

BETAS, EPSILON = (0.9, 0.999), 1e-8
ROW_BETA = 0.95
_AHEAD = 6  # A row is fetched from memory while so many before it are worked on.

Optional = np.ndarray | None


def _read_rows(
    out: np.ndarray,
    table: np.ndarray,
    rows: Optional,
    decayed: int,
    log_decay: np.ndarray,
    markers: Optional = None,
    anchor: Optional = None,
    places: Optional = None,
) -> None:
    for number, at in enumerate(range(len(out)) if places is None else places):
        if at < 0:
            continue
        row = number if rows is None else rows[number]
        out[at] = table[row] if row >= 0 else 0
        if row >= 0 and markers is not None:
            factor = np.exp(log_decay[0] - np.broadcast_to(markers, len(table))[row])
            towards = 0 if anchor is None else anchor[row, :decayed]
            out[at, :decayed] = out[at, :decayed] * factor + towards * (1 - factor)


@kernel(_read_rows)
def read_rows(
    out: Floats,
    table: Floats,
    rows: Integers,
    decayed: Integers,
    log_decay: Doubles,
    markers: Doubles,
    anchor: Floats,
    places: Integers,
) -> None:
    """Copy rows to `out`, decayed if there are markers. A skipped row gives zeros.

    They fill `out` in order, or else go to its rows at `places`, of which the negative ones are left out.
    """
    decay = _Decay(decayed, log_decay, markers, anchor)
    for number, row in _positions(select(places.given, places.columns, out.rows), rows, markers, table):
        at = look_up(places, number, number)
        with when(at >= 0):
            for is_held in branch(row >= 0):
                factor = decay.factor(row) if is_held else None
                for span in spans(out.columns):
                    out[at, span] = 0 if factor is None else decay.apply(table[row, span], row, span, factor)


def gather_rows(out: np.ndarray, table: np.ndarray, rows: np.ndarray) -> None:
    """Set out = table[rows], with zeros for negative rows."""
    read_rows(out, table, rows, 0, 0.0)


def _adam(
    gradient: np.ndarray, mean: np.ndarray, square: np.ndarray, correction: np.ndarray, rows: Optional
) -> None:
    for at, row in enumerate(range(len(gradient)) if rows is None else rows):
        if row >= 0:
            mean[row] = BETAS[0] * mean[row] + (1 - BETAS[0]) * gradient[at]
            square[row] = BETAS[1] * square[row] + (1 - BETAS[1]) * gradient[at] ** 2
            gradient[at] = mean[row] / (np.sqrt(square[row]) * correction[0] + EPSILON)


@kernel(_adam)
def adam(gradient: Floats, mean: Floats, square: Floats, correction: Floats, rows: Integers) -> None:
    """Update Adam's moments, and overwrite the gradient with its direction."""
    factor = correction[0]
    for at, row in _positions(gradient.rows, rows, None, mean, square):
        with when(row >= 0):
            for span in spans(gradient.columns):
                step = gradient[at, span]
                first = multiply_add(BETAS[0], mean[row, span], (1 - BETAS[0]) * step)
                second = multiply_add(BETAS[1], square[row, span], (1 - BETAS[1]) * step * step)
                mean[row, span], square[row, span] = first, second
                gradient[at, span] = first / multiply_add(intrinsic("sqrt", second), factor, EPSILON)


def _normalise_rows(gradient: np.ndarray, square: np.ndarray, correction: np.ndarray, rows: Optional) -> None:
    for at, row in enumerate(range(len(gradient)) if rows is None else rows):
        if row >= 0:
            square[row, 0] = ROW_BETA * square[row, 0] + (1 - ROW_BETA) * np.mean(gradient[at] ** 2)
            gradient[at] /= np.sqrt(square[row, 0]) * correction[0] + EPSILON


@kernel(_normalise_rows)
def normalise_rows(gradient: Floats, square: Floats, correction: Floats, rows: Integers) -> None:
    """Update each row's running mean square, and divide its gradient by the root of that."""
    share = (1 - ROW_BETA) / gradient.columns.convert("sitofp", FLOAT)
    for at, row in _positions(gradient.rows, rows, None, square):
        with when(row >= 0):
            total = Variable(0, Span(at, SUM_LANES).type)
            for span in spans(gradient.columns, SUM_LANES):
                total.value = multiply_add(gradient[at, span], gradient[at, span], total.value)
            square[row, 0] = second = multiply_add(ROW_BETA, square[row, 0], share * total.value.sum())
            scale = 1 / multiply_add(intrinsic("sqrt", second), correction[0], EPSILON)
            for span in spans(gradient.columns):
                gradient[at, span] *= scale


def _descend(
    table: np.ndarray,
    direction: np.ndarray,
    rate: np.ndarray,
    floor: float,
    rows: Optional,
    decayed: int,
    log_decay: np.ndarray,
    markers: np.ndarray,
    anchor: Optional = None,
) -> None:
    values = np.empty_like(direction)
    _read_rows(values, table, rows, decayed, log_decay, markers, anchor)
    values -= rate[0] * direction
    values[:, :decayed] = np.maximum(values[:, :decayed], floor)
    if rows is None:
        table[...] = values
    else:
        table[rows[rows >= 0]], markers[rows[rows >= 0]] = values[rows >= 0], log_decay[0]


@kernel(_descend)
def descend(
    table: Floats,
    direction: Floats,
    rate: Floats,
    floor: Floats,
    rows: Integers,
    decayed: Integers,
    log_decay: Doubles,
    markers: Doubles,
    anchor: Floats,
) -> None:
    """Decay the rows, subtract the rate times the direction, and clamp at `floor`.

    The markers of the listed `rows` are brought up to date. Without `rows`, one marker serves for all.
    """
    decay, step, least = _Decay(decayed, log_decay, markers, anchor), 0 - rate[0], floor[0]
    for at, row in _positions(direction.rows, rows, markers, table):
        with when(row >= 0):
            factor = decay.factor(row)
            for span in spans(direction.columns):
                decayed_value = decay.apply(table[row, span], row, span, factor)
                value = multiply_add(step, direction[at, span], decayed_value)
                table[row, span] = select(span.below(decay.columns), maximum(value, least), value)
            with when(rows.given):
                markers[row] = log_decay[0]


def _positions(
    count: Value, rows: Integers, markers: Doubles | None, *tables: Floats
) -> Iterator[tuple[Value, Value]]:
    """Loop over the rows, and prefetch those that come next from each of the tables."""
    for at in loop(0, count):
        row, later = Variable(at), Variable(at + _AHEAD)
        with when(rows.given):
            row.value, later.value = rows[at], maximum(rows[minimum(at + _AHEAD, count - 1)], 0)
            if markers is not None:
                markers.prefetch(0, later.value)
        for table in tables:
            table.prefetch_row(later.value)
        yield at, row.value


class _Decay:
    def __init__(self, decayed: Integers, log_decay: Doubles, markers: Doubles, anchor: Floats) -> None:
        self.columns, self._log_decay, self._markers, self._anchor = decayed[0], log_decay[0], markers, anchor
        self._marker, self._factor = Variable(self._log_decay), Variable(1, FLOAT)

    def factor(self, row: Value) -> Value:
        """Return what a row is owed. Neighbours often have the same marker, so the last result is kept."""
        with when(self._markers.given), when(self._markers[row].differs_from(self._marker.value)):
            self._marker.value = self._markers[row]
            owed = intrinsic("exp", self._log_decay - self._marker.value)
            self._factor.value = owed.convert("fptrunc", FLOAT)
        return self._factor.value

    def apply(self, values: Value, row: Value, span: Span, factor: Value) -> Value:
        decayed = Variable(values * factor)
        with when(self._anchor.given):
            decayed.value += self._anchor[row, span] * (1 - factor)
        return select(span.below(self.columns), decayed.value, values)
