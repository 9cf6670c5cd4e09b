"""Adds rows to the metrics file from a thread, so that slow storage does not hold up a step."""

import threading
import time
from typing import Any

from distlm.runs.lease import Lease
from distlm.runs.run_folder import METRICS, as_lines

_PAUSE_SECONDS = 0.2, 30.0
_PAUSE_PER_WRITE = 20  # an object store takes the whole file each time, so a long one is written less often


class MetricsWriter:
    def __init__(self, lease: Lease) -> None:
        self._lease, self._waiting = lease, list[dict[str, Any]]()
        self._writing, self._closed = threading.Lock(), threading.Event()
        self._fault: Exception | None = None
        threading.Thread(target=self._keep_up, name="journal", daemon=True).start()

    def add(self, rows: list[dict[str, Any]]) -> None:
        if self._fault:
            raise self._fault
        self._waiting.extend(rows)

    def flush(self) -> None:
        with self._writing:
            if self._fault:
                raise self._fault
            if rows := self._waiting[:]:
                try:
                    self._lease.confirm()
                    self._lease.run.append(METRICS, as_lines(rows))
                except Exception as error:
                    self._fault = error
                    raise
                del self._waiting[: len(rows)]

    def close(self) -> None:
        self._closed.set()
        self.flush()

    def _keep_up(self) -> None:
        shortest, longest = _PAUSE_SECONDS
        pause = shortest
        while not self._closed.wait(pause):
            started = time.monotonic()
            try:
                self.flush()
            except Exception:
                return  # the next call raises it
            pause = min(shortest + _PAUSE_PER_WRITE * (time.monotonic() - started), longest)
