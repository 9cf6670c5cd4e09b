"""This turns Ctrl-C, SIGTERM, a closed terminal or a scheduler's warning into a request to save and stop."""

import signal
import threading
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class StopSignal:
    """Call it to learn whether a signal has come. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self._received = False
        # A handler that a C library has installed reads as None. It could not be put back, so it stays.
        self._before = {each: handler for each in _SIGNALS if (handler := signal.getsignal(each)) is not None}
        if self._before.get(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            del self._before[signal.SIGHUP]

    def __call__(self) -> bool:
        return self._received

    def __enter__(self) -> "StopSignal":
        self.install()
        return self

    def __exit__(self, *exception: Any) -> None:
        _set_handlers(self._before)

    def install(self) -> None:
        """Install the handlers. Call it again after `ray.init`, which replaces the one for SIGTERM."""
        _set_handlers(dict.fromkeys(self._before, self._handle))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = True


def _set_handlers(handlers: dict[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, handler)
