"""Wait for storage on threads, to overlap the waits for small files and to get away from a hung mount."""

import atexit
import contextvars
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 16
_HELD_RESULTS = 256
_NAME = "storage"
_EXIT_SECONDS = 2.0


def in_threads(action: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield the action's result for each item, in order. Only a few hundred results are held at once."""
    with ThreadPoolExecutor(_THREADS) as threads:
        for first in range(0, len(items), _HELD_RESULTS):
            yield from threads.map(action, items[first : first + _HELD_RESULTS])


def in_background(action: Callable[[], Result]) -> Future[Result]:
    """Start an action on a thread of its own. Unlike an executor's, it can be left behind if it hangs."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name=_NAME, daemon=True).start()
    return future


@atexit.register
def _let_threads_finish() -> None:
    """Give the threads a moment, as one that is inside Arrow while Python shuts down could crash it."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == _NAME and thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))
