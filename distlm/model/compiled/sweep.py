"""A sweep takes the softmax of `softmax/exact.py` through a table, a tile of rows at a time.

Its `sums` have a column for each example. Their rows are G, which only training has, then s and the shift.
"""

import numpy as np

from distlm.kernels.elementwise import copy, plus_product
from distlm.kernels.products import TILE_ROWS, multiply
from distlm.kernels.scratch import blocks, padded
from distlm.kernels.softmax import NO_LOGIT, exponentiate

COLUMNS = 256
"""A tile has at most this many examples, so that it stays in a core's second-level cache."""

_TILE_WEIGHTS, _FEWEST_ROWS, _MOST_ROWS = 12_288, 96, 192


def tiles(table: np.ndarray, most: int) -> list[slice]:
    """Cut a table into tiles that suit the cache, or into `most` larger ones if they would be more."""
    rows, width = table.shape
    size = min(max(_TILE_WEIGHTS // width, _FEWEST_ROWS), _MOST_ROWS)
    return blocks(rows, max(size, rows // most), TILE_ROWS) if rows else []


def new_sums(parts: int, rows: int, columns: int) -> np.ndarray:
    """Return the sums of several sweeps, stacked along the first dimension."""
    return padded(parts * rows, columns).reshape(parts, rows, columns)


def clear(sums: np.ndarray) -> None:
    copy(sums[:-1], 0.0)
    copy(sums[-1], NO_LOGIT)


def add_tile(sums: np.ndarray, logits: np.ndarray, rows: np.ndarray) -> None:
    """Turn a tile's logits into P, and add it to the sums. `rows` are the tile's rows of the table."""
    exponentiate(logits, sums)
    if len(sums) > 2:
        multiply(sums[:-2], rows[:, :-1].T, logits, sums[:-2])


def combine(total: np.ndarray, parts: np.ndarray) -> None:
    """Add up the sums of several sweeps under their highest shift. This overwrites their own shifts."""
    clear(total[-2:])
    exponentiate(parts[:, -1], total[-2:])
    for number, part in enumerate(parts):
        plus_product(total[:-1], total[:-1] if number else 0.0, part[:-1], part[-1])
