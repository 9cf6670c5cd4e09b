"""A plan is all that differs from one step's replay to the next, worked out ahead of the step."""

import numpy as np

from distlm.kernels.indices import invert
from distlm.kernels.rows import add_rows
from distlm.parallel.ownership import Route


class Plan:
    """A plan is made while the previous step runs, so it holds its arrays until `load` copies them in."""

    def __init__(self, seed: int, step: int, first: int, size: int) -> None:
        self.step, self.key = step, (seed, step)
        self.first, self.size = first, size
        """This worker has `size` of the step's examples, from number `first` on."""
        self.routes: dict[object, Route] = {}
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []

    def put(
        self, buffer: np.ndarray, values: np.ndarray, fill: float | None = None, most: int = 2**62
    ) -> None:
        """Plan to write `values` at the start of a buffer, and `fill` in up to `most` places after them."""
        self._copies.append((buffer[: len(values)], values))
        if fill is not None and len(values) < len(buffer):
            self._copies.append((buffer[len(values) : len(values) + most], np.array(fill)))

    def load(self) -> None:
        for place, values in self._copies:
            place[...] = values


def integers(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.int64)


class Scatter:
    """A scatter adds weights[entry] * source[rows[entry]] to the row of a gradient that is the entry's key.

    The plan sorts the entries by key. So any thread can take any block of the gradient, and the sums come
    out the same. Without `rows`, an entry reads the row of its own number.
    """

    def __init__(
        self, keys: int, source: np.ndarray, weights: np.ndarray | None = None, rows: np.ndarray | None = None
    ) -> None:
        self._source, self._weights, self._rows = source, weights, rows
        self._starts, self._order = integers(keys + 1), integers(len(source if rows is None else rows))

    def plan(self, plan: Plan, keys: np.ndarray, bound: int | None = None) -> None:
        """Plan for these keys. With a `bound`, the gradient is summed for the rows below it only."""
        starts = np.empty_like(self._starts[: None if bound is None else bound + 1])
        order = np.empty_like(keys)
        invert(starts, order, keys)
        plan.put(self._starts, starts)
        plan.put(self._order, order[: starts[-1]])

    def fix(self, keys: np.ndarray) -> "Scatter":
        """Use the same keys at every step."""
        invert(self._starts, self._order, keys)
        return self

    def add_to(self, gradient: np.ndarray, block: slice) -> None:
        """Add to `gradient`, which holds the rows of `block`."""
        out, starts = gradient[:, : self._source.shape[1]], self._starts[block.start : block.stop + 1]
        add_rows(out, self._source, self._rows, starts, self._weights, self._order)
