"""Scratch matrices are laid out for the cache, and work is cut into blocks that suit the kernels."""

from itertools import pairwise

import numpy as np

from distlm.kernels.language import CACHE_LINE

LINE = CACHE_LINE // 4
"""A cache line holds this many floats, and every vector width divides it."""


def zeros(rows: int, columns: int) -> np.ndarray:
    """Return a contiguous matrix that starts on a cache line. It takes no memory until it is used."""
    raw = np.zeros(rows * columns + LINE, np.float32)
    return raw[-raw.ctypes.data % CACHE_LINE // 4 :][: rows * columns].reshape(rows, columns)


def padded(rows: int, columns: int) -> np.ndarray:
    """Return a matrix of zeros whose rows start on cache lines.

    The rows are an odd number of lines apart. At a power of two, a column would fall into a few sets of the
    cache and evict itself.
    """
    return zeros(rows, (-(-columns // LINE) | 1) * LINE)[:, :columns]


class Scratch:
    """A scratch hands out padded matrices, and hands the same ones out again after `rewind`.

    A task that works through blocks rewinds after each, so that its working set stays in the cache.
    """

    def __init__(self) -> None:
        self._matrices: list[np.ndarray] = []
        self._taken = 0

    def take(self, rows: int, columns: int) -> np.ndarray:
        if self._taken == len(self._matrices):
            self._matrices.append(padded(rows, columns))
        matrix = self._matrices[self._taken]
        if rows > matrix.shape[0] or columns > matrix.shape[1]:
            matrix = self._matrices[self._taken] = padded(*np.maximum(matrix.shape, (rows, columns)))
        self._taken += 1
        return matrix[:rows, :columns]

    def rewind(self) -> "Scratch":
        self._taken = 0
        return self


def cut(whole: int | slice, parts: int, multiple: int = 1) -> list[slice]:
    """Cut a range into at most `parts` even slices, of which all but the last are multiples long."""
    start, stop = (0, whole) if isinstance(whole, int) else (whole.start, whole.stop)
    units = -(-(stop - start) // multiple)
    parts = max(1, min(parts, units))
    edges = (min(start - (-units * at // parts) * multiple, stop) for at in range(parts + 1))
    return [slice(*pair) for pair in pairwise(edges)]


def blocks(whole: int | slice, most: int, multiple: int = 1) -> list[slice]:
    """Cut a range into as few even slices as are each about `most` long at most."""
    size = whole if isinstance(whole, int) else whole.stop - whole.start
    return cut(whole, -(-size // most), multiple)
