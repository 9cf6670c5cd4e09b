"""Overlap the waits for a disk or an object store, which take most of a small file's time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 16
_HELD_RESULTS = 256


def in_threads(action: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield the action's result for each item, in order. Only a few hundred results are held at once."""
    with ThreadPoolExecutor(_THREADS) as threads:
        for first in range(0, len(items), _HELD_RESULTS):
            yield from threads.map(action, items[first : first + _HELD_RESULTS])
