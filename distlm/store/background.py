"""Run work on threads that can be left behind, because nothing can interrupt a call to a hung mount."""

import atexit
import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

_NAME = "storage"
_EXIT_SECONDS = 2.0


def in_background(action: Callable[[], Result]) -> Future[Result]:
    """Start an action on a thread of its own. Unlike an executor's, it lets the process exit."""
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
