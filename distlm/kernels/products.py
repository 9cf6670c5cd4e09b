"""The matrix product keeps a tile of its result in registers. Transposition turns operands its way."""

import numpy as np

from distlm.kernels.language import (
    Floats,
    Span,
    Value,
    Variable,
    branch,
    code,
    loop,
    maximum,
    minimum,
    multiply_add,
    select,
    spans,
    when,
)
from distlm.kernels.library import kernel

TILE_ROWS = 6
_DEPTH = 128  # So many rows of a strip of the right factor stay in the first-level cache.


def _multiply(out: np.ndarray, left: np.ndarray, right: np.ndarray, start: np.ndarray | None = None) -> None:
    out[...] = left @ right + (0 if start is None else start)


@kernel(_multiply)
def multiply(out: Floats, left: Floats, right: Floats, start: Floats) -> None:
    """Set out = start + left @ right. `left` may have any strides, and `start` may broadcast or be `out`.

    Each sum runs in order of depth, so its bits depend neither on the vector width nor on other columns.
    """
    lanes, most = code.target.lanes, code.target.registers // 8
    deepest = select(left.column_stride.equals(4), 2 * _DEPTH, _DEPTH)
    passes = maximum((left.columns + deepest - 1) // deepest, 1)
    depth = (left.columns + passes - 1) // passes
    for first in loop(0, left.columns, depth):
        depths = first, minimum(first + depth, left.columns)

        def strip(columns: list[Span], depths: tuple[Value, Value] = depths) -> None:
            whole = out.rows - out.rows % TILE_ROWS
            for row in loop(0, whole, TILE_ROWS):
                _tile(out, left, right, start, [row + at for at in range(TILE_ROWS)], columns, depths)
            # The last rows take a smaller tile. If they are odd in number, it computes one of them twice.
            for size in (2, 4, 6):
                with when(((out.rows - whole + 1) & -2).equals(size)):
                    rows = [minimum(whole + at, out.rows - 1) for at in range(size)]
                    _tile(out, left, right, start, rows, columns, depths)

        whole = out.columns & -(most * lanes)
        for column in loop(0, whole, most * lanes):
            strip([Span(column + at * lanes, lanes) for at in range(most)])
        for count in range(1, most + 1):
            with when(((out.columns - whole + lanes - 1) // lanes).equals(count)):
                *full, last = (whole + at * lanes for at in range(count))
                strip([*(Span(each, lanes) for each in full), Span(last, lanes, out.columns - last)])


def _tile(
    out: Floats,
    left: Floats,
    right: Floats,
    start: Floats,
    rows: list[Value],
    columns: list[Span],
    depths: tuple[Value, Value],
) -> None:
    cells = [(row, span, Variable(0, span.type)) for row in rows for span in columns]
    for is_first in branch(depths[0].equals(0)):
        if not is_first:
            for row, span, total in cells:
                total.value = out[row, span]
            continue
        with when(start.given):
            for is_constant in branch(start.column_stride.equals(0)):
                for row, span, total in cells:
                    total.value = start[row, 0] if is_constant else start[row, span]
    for row in rows:  # The next tile's place is fetched while this one is computed.
        for span in columns[:: 16 // columns[0].lanes]:
            out.prefetch(row + TILE_ROWS, span)

    for depth in loop(*depths):
        vectors = [right[depth, span] for span in columns]
        for at, row in enumerate(rows):
            factor = left[row, depth]
            for vector, (_, _, total) in zip(vectors, cells[at * len(columns) :], strict=False):
                total.value = multiply_add(factor, vector, total.value)
    for row, span, total in cells:
        out[row, span] = total.value


def _transpose(out: np.ndarray, values: np.ndarray) -> None:
    out[...] = values.T


@kernel(_transpose)
def transpose(out: Floats, values: Floats) -> None:
    """Set out = values.T, in squares of 8 by 8 that are turned in registers."""
    for rows in spans(values.rows, 8):
        for columns in spans(values.columns, 8):
            square = [values[minimum(rows.start + at, values.rows - 1), columns] for at in range(8)]
            for bit in (1, 2, 4):  # Each round swaps one bit of the row number with that bit of the lane.
                for low in (at for at in range(8) if not at & bit):
                    pair = square[low], square[low + bit]
                    picks = [lane & ~bit | (8 if lane & bit else 0) for lane in range(8)]
                    square[low] = pair[0].lanes(picks, pair[1])
                    square[low + bit] = pair[0].lanes([each | bit for each in picks], pair[1])
            for at, vector in enumerate(square):
                with when(columns.start + at < values.columns):
                    out[columns.start + at, rows] = vector
