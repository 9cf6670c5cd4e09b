"""The examples are divided into tasks, and each task's products are added to the weights' gradients.

Threads must never add to the same numbers, and every sum must keep its order. In a small network, each task
therefore has its own copy of the gradients. In a large one those copies would take too much memory and time.
There the examples go in rounds of one short task for each thread, and a round's products are deferred. They
are taken tile by tile into a single copy, beside the next round, where they also fill the threads' idle time.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from distlm.kernels.products import TILE_ROWS, multiply
from distlm.kernels.scratch import LINE, blocks, cut, padded
from distlm.kernels.tape import Tape

_TASKS_A_THREAD, _TASK_EXAMPLES, _DEFERRED_EXAMPLES = 8, 128, 256
_CHEAP_COPIES, _MOST_COPIES = 2**23, 2**25
"""All the tasks' copies together should hold so many numbers, and may hold so many."""
_CACHED_WEIGHTS, _SHORT_BLOCK, _LONG_BLOCK = 2**21, 96, 384
"""A short block's activations stay in the cache. Larger weights are better read once for a long one."""
_SHORTEST_SIDE, _LONGEST_SIDE = 64, 384


def fewest_rounds(late_rows: bool, data_shards: int, is_sparse: bool) -> int:
    """Late rows change direction between two rounds. The exact softmax cannot be taken in parts."""
    return 2 if late_rows and data_shards > 1 and is_sparse else 1


class Division(NamedTuple):
    rounds: int
    tasks: int
    """Each round has so many."""
    block: int
    """A task takes at most about so many examples through the network at a time."""
    defers: bool = False

    @classmethod
    def of(cls, examples: int, threads: int, weights: int, rounds: int = 1) -> "Division":
        """Divide the examples into at least so many rounds, for a network with so many multiplied weights.

        Several tasks a thread even out the threads' speeds, but small ones spend too long on their copies.
        """
        block = _SHORT_BLOCK if weights < _CACHED_WEIGHTS else _LONG_BLOCK
        most = -(-examples // (LINE * rounds))
        if threads == 1:
            return cls(rounds, 1, block)
        if 2 * threads * weights > _MOST_COPIES:
            rounds = max(-(-examples // (_DEFERRED_EXAMPLES * threads)), rounds)
            return cls(rounds, min(threads, most), _DEFERRED_EXAMPLES, defers=True)
        cheap = max(_CHEAP_COPIES // (weights * threads + 1), 2)
        tasks_a_thread = min(_TASKS_A_THREAD, cheap, examples // (_TASK_EXAMPLES * threads * rounds))
        return cls(rounds, min(threads * max(tasks_a_thread, 1), most), block)

    @property
    def copies(self) -> int:
        return 1 if self.defers else self.tasks

    def of_examples(self, examples: int) -> list[list[slice]]:
        """Return each round's tasks."""
        tasks = cut(examples, self.rounds * self.tasks, LINE)
        return [tasks[first : first + self.tasks] for first in range(0, len(tasks), self.tasks)]


class Products:
    """This adds products to gradients. If it defers them, their factors must stay as they are meanwhile."""

    def __init__(self, division: Division, weights: int) -> None:
        self._defers = division.defers
        self._side = min(max(math.isqrt(weights // (2 * division.tasks)), _SHORTEST_SIDE), _LONGEST_SIDE)
        self._started: set[int] = set()
        self._deferred = defaultdict[int, list[tuple[np.ndarray, np.ndarray, np.ndarray, bool]]](list)

    def add(self, out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        """The step's first product overwrites `out`."""
        is_started = (key := out.ctypes.data) in self._started
        self._started.add(key)
        if self._defers:
            self._deferred[key].append((out, left, right, is_started))
        else:
            multiply(out, left, right, out if is_started else None)

    def take_deferred(self) -> Callable[[Tape], None]:
        """Return a function that records the products that have been deferred so far."""
        deferred, self._deferred = self._deferred, defaultdict(list)

        def record(tape: Tape) -> None:
            for products in deferred.values():
                height, width = products[0][0].shape
                tiles = blocks(height, self._side, TILE_ROWS), blocks(width, self._side, 4 * LINE)
                for rows, columns in product(*tiles):
                    with tape.task():
                        for out, left, right, is_started in products:
                            tile = out[rows, columns]
                            multiply(tile, left[rows], right[:, columns], tile if is_started else None)

        return record


class PartialSums:
    """These are some copies of a matrix's gradient, one below another."""

    def __init__(self, copies: int, rows: int, columns: int, products: Products) -> None:
        self.stacked, self._rows, self._products = padded(copies * rows, columns), rows, products

    def add_product(self, copy: int, left: np.ndarray, right: np.ndarray) -> None:
        self._products.add(self.stacked[copy * self._rows :][: len(left)], left, right)
