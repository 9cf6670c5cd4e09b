"""Append rows to the metrics file from a thread, so that slow storage does not hold up a step."""

import threading
import time
from typing import Any

from distlm.store.log_file import LogFile
from distlm.store.run_folder import METRICS, as_lines
from distlm.training.lease import Lease

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 30.0
_PAUSE_PER_WRITE = 20  # Slow storage is written to less often.


class MetricsWriter:
    def __init__(self, lease: Lease) -> None:
        self._lease, self._waiting = lease, list[dict[str, Any]]()
        self._file = LogFile(lease.run, METRICS)
        self._writing, self._closed = threading.Lock(), threading.Event()
        self._error: Exception | None = None
        threading.Thread(target=self._flush_periodically, name="metrics", daemon=True).start()

    def start_with(self, rows: list[dict[str, Any]]) -> None:
        """Replace the file's rows. This comes before the first `add`."""
        self._lease.confirm()
        self._file.replace(as_lines(rows))

    def add(self, rows: list[dict[str, Any]]) -> None:
        if self._error:
            raise self._error
        self._waiting.extend(rows)

    def flush(self) -> None:
        with self._writing:
            if self._error:
                raise self._error
            if rows := self._waiting[:]:
                try:
                    self._lease.confirm()
                    self._file.append(as_lines(rows))
                except Exception as error:
                    self._error = error
                    raise
                del self._waiting[: len(rows)]

    def close(self) -> None:
        self._closed.set()
        self.flush()
        if self._file.has_tail:
            self._lease.confirm()
            self._file.consolidate()

    def _flush_periodically(self) -> None:
        pause = _SHORTEST_PAUSE_SECONDS
        while not self._closed.wait(pause):
            started = time.monotonic()
            try:
                self.flush()
            except Exception:
                return  # The next `add` or `flush` raises the error.
            seconds = time.monotonic() - started
            pause = min(_SHORTEST_PAUSE_SECONDS + _PAUSE_PER_WRITE * seconds, _LONGEST_PAUSE_SECONDS)
