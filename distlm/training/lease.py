"""A lease gives a run a single writer, and records in the run folder how that writer fares.

The writer holds it by rewriting the status file every second. An error is reported in one line, so its
traceback, including a worker's part, is kept beside the status.
"""

import os
import re
import socket
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from distlm.errors import DamagedError, DistlmError, Interrupted, Unreachable, UserError
from distlm.store.folder import Folder, redact
from distlm.store.run_folder import LAPSE_SECONDS, STATUS, stored_status

_HEARTBEAT_SECONDS = 1.0
_SETTLE_SECONDS = 0.1
_WATCH_SECONDS = 5.0  # Even an old heartbeat is watched, because clocks differ and storage has outages.
_COLOURS = re.compile(r"\x1b\[\d+m")  # Ray puts these into a worker's traceback.


class Lease:
    def __init__(self, run: Folder, **status: Any) -> None:
        """Take the lease. Wait for a dead writer's lease to expire, and refuse if its writer lives."""
        self.run = run
        self.attempt = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"
        """This id is unique to this writer, and sorts after the ids of earlier writers."""
        self._status_lock, self._file_lock = threading.Lock(), threading.Lock()
        before = self._wait_until_free()
        self.status: dict[str, Any] = {
            "state": "running",
            "step": before.get("step", 0),
            "restarts": before.get("restarts", 0) + (before.get("state") in ("running", "failed")),
            "best": before.get("best"),
            "checkpoint": before.get("checkpoint"),
            "workers": [],
            **status,
            "writer": {"attempt": self.attempt, "node": socket.gethostname(), "pid": os.getpid()},
        }
        started = time.monotonic()
        self._write()
        # If two writers start together, the one that wrote last keeps the lease.
        time.sleep(min(_SETTLE_SECONDS + 3 * (time.monotonic() - started), _WATCH_SECONDS))
        if not self._is_mine(current := self._read()):
            raise self._held_error(current)
        self._superseded, self._released = False, threading.Event()
        self._heartbeats = threading.Thread(target=self._send_heartbeats, name="lease", daemon=True)
        self._heartbeats.start()

    def report(self, **status: Any) -> None:
        """Update the status that the next heartbeat writes. Raise if the lease has been lost."""
        if self._superseded:
            raise DistlmError(
                f"{self.run} has been taken over by another process, deleted or unmounted, "
                "so this one stops; if it comes back, run the same command again"
            )
        with self._status_lock:
            self.status = self.status | status

    def confirm(self) -> None:
        """Check with the storage that the lease is still held."""
        self._superseded |= not self._is_mine(self._read())
        self.report()

    def release(self, state: str, error: str | None = None) -> None:
        self._released.set()
        self._heartbeats.join()
        if not self._superseded and self._is_mine(self._read()):
            self.status |= {"state": state} | ({"error": error} if error else {})
            self._write(durable=True)

    def release_after(self, failure: BaseException) -> None:
        """Record what has stopped the run."""
        if isinstance(failure, Interrupted):
            self.release("paused")
            return
        if isinstance(failure, Exception):
            self.keep_traceback(failure)
        with suppress(OSError, DistlmError):  # The first fault is the one to show, and the lease lapses.
            self.release("failed", redact(str(failure)) or type(failure).__name__)

    def keep_traceback(self, error: BaseException) -> None:
        """Store the traceback if the storage allows it, which may be the very thing that failed."""
        with suppress(OSError, DistlmError):
            # A deleted run stays deleted.
            if not isinstance(error, Unreachable) and self.run.is_file(STATUS):
                name = f"failures/{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.txt"
                self.run.put(name, f"{traceback_of(error)}\n".encode(errors="replace"), durable=False)

    def _send_heartbeats(self) -> None:
        while not self._superseded and not self._released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError, DistlmError):  # The training loop meets these too, and reports them.
                self.run.with_retries(self._renew)

    def _renew(self) -> None:
        self.confirm()
        self._write()

    def _wait_until_free(self) -> dict[str, Any]:
        first, started = self._read(), time.monotonic()
        current = first
        while current.get("state") == "running":
            if current["heartbeat"] != first["heartbeat"]:
                raise self._held_error(current)
            looks_old = time.time() - current["heartbeat"] > LAPSE_SECONDS
            if time.monotonic() - started > (_WATCH_SECONDS if looks_old else LAPSE_SECONDS):
                break
            time.sleep(_SETTLE_SECONDS)
            current = self._read()
        return current

    def _held_error(self, status: dict[str, Any]) -> UserError:
        writer = status.get("writer", {})
        who = f"process {writer.get('pid')} on {writer.get('node')}"
        return UserError(f"{self.run} is being trained by {who}; stop that, or choose another --run")

    def _is_mine(self, status: dict[str, Any]) -> bool:
        return bool(status.get("writer", {}).get("attempt") == self.attempt)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(self._alone(lambda: stored_status(self.run)))
        except (FileNotFoundError, DamagedError):
            return {}

    def _write(self, durable: bool = False) -> None:
        self._alone(
            lambda: self.run.put_json(STATUS, self.status | {"heartbeat": time.time()}, durable=durable)
        )

    def _alone(self, request: Callable[[], Any]) -> Any:
        """Make one request at a time. The deadline covers the lock too, which a hung request would keep."""

        def locked() -> Any:
            with self._file_lock:
                return request()

        return self.run.with_retries(locked)


def is_debugging() -> bool:
    return os.environ.get("DISTLM_DEBUG", "0") not in ("", "0")


def traceback_of(error: BaseException) -> str:
    return redact(_COLOURS.sub("", "".join(traceback.format_exception(error)))).rstrip()
