"""One writer to a run. The status file is the lease: its writer rewrites it every second."""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from distlm.errors import DamagedError, DistlmError, UserError
from distlm.runs.run_folder import LAPSE_SECONDS, STATUS
from distlm.store.folder import Folder

HEARTBEAT_SECONDS = 1.0
_SETTLE_SECONDS = 0.1
_WATCH_SECONDS = 5.0  # even a heartbeat that looks old is watched, as clocks differ and storage has outages


class Lease:
    def __init__(self, run: Folder, **status: Any) -> None:
        """Take the lease, waiting for a dead writer's to lapse. A live writer's is refused."""
        self.run = run
        self.attempt = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"
        """Unique to this writer, and later in sort order than an earlier writer's."""
        self._changing, self._storing = threading.Lock(), threading.Lock()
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
        # Of two that start together, the one that wrote last keeps it.
        time.sleep(min(_SETTLE_SECONDS + 3 * (time.monotonic() - started), _WATCH_SECONDS))
        if not self._is_mine(current := self._read()):
            raise self._taken(current)
        self._superseded, self._released = False, threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._heart.start()

    def report(self, **status: Any) -> None:
        """Set what the next heartbeat says."""
        if self._superseded:
            raise DistlmError(
                f"{self.run} has been taken over by another process, or deleted, so this one stops"
            )
        with self._changing:
            self.status = self.status | status

    def confirm(self) -> None:
        """Check with the storage that the lease is still held."""
        self._superseded |= not self._is_mine(self._read())
        self.report()

    def release(self, state: str, error: str | None = None) -> None:
        self._released.set()
        self._heart.join()
        if not self._superseded and self._is_mine(self._read()):
            self.status |= {"state": state} | ({"error": error} if error else {})
            self._write(durable=True)

    def _beat(self) -> None:
        while not self._superseded and not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, DistlmError):  # the loop meets and reports both for itself
                self.run.with_retries(self._renew)

    def _renew(self) -> None:
        self.confirm()
        self._write()

    def _wait_until_free(self) -> dict[str, Any]:
        first, started = self._read(), time.monotonic()
        current = first
        while current.get("state") == "running":
            if current["heartbeat"] != first["heartbeat"]:
                raise self._taken(current)
            looks_old = time.time() - current["heartbeat"] > LAPSE_SECONDS
            if time.monotonic() - started > (_WATCH_SECONDS if looks_old else LAPSE_SECONDS):
                break
            time.sleep(_SETTLE_SECONDS)
            current = self._read()
        return current

    def _taken(self, status: dict[str, Any]) -> UserError:
        writer = status.get("writer", {})
        who = f"process {writer.get('pid')} on {writer.get('node')}"
        return UserError(f"{self.run} is being trained by {who}; stop that, or choose another --run")

    def _is_mine(self, status: dict[str, Any]) -> bool:
        return bool(status.get("writer", {}).get("attempt") == self.attempt)

    def _read(self) -> dict[str, Any]:
        try:
            with self._storing:
                return dict(self.run.get_json(STATUS))
        except (FileNotFoundError, DamagedError):
            return {}

    def _write(self, durable: bool = False) -> None:
        with self._storing:
            self.run.put_json(STATUS, self.status | {"heartbeat": time.time()}, durable=durable)
