"""Name and read the files that describe a run, and let its log of metrics grow on any storage."""

import json
import time
from contextlib import suppress
from typing import Any, NotRequired

import yaml
from typing_extensions import TypedDict

from distlm.errors import DamagedError, UserError
from distlm.store.folder import Folder
from distlm.store.model_folder import BEST, CHECKPOINTS
from distlm.store.validation import check_shape

KIND = "run"
CONFIG, METRICS, STATUS, MIRRORS = "config.yaml", "metrics.jsonl", "status.json", "mlflow.json"
REPORT, EVALUATIONS = "report.json", "evaluations"

LAPSE_SECONDS = 10.0
"""A writer whose last heartbeat is older than this is presumed dead."""
PART_BYTES = 2**16


class _Status(TypedDict):
    state: str
    heartbeat: float
    step: NotRequired[int]
    restarts: NotRequired[int]
    workers: NotRequired[list[dict[str, Any]]]


def stored_status(run: Folder) -> dict[str, Any]:
    check_shape(status := run.get_json(STATUS), _Status, run / STATUS)
    return dict(status)


def read_status(run: Folder) -> dict[str, Any]:
    """Return the run's last status, changed to failed if its writer's heartbeat has stopped."""
    try:
        status = stored_status(run)
    except (FileNotFoundError, NotADirectoryError, DamagedError) as error:
        kind = run.kind() if run.is_folder() else None
        if kind == KIND:  # A power cut may lose the status, because heartbeats are not flushed.
            unknown: dict[str, Any] = {"step": 0, "restarts": 0, "layout": None, "workers": []}
            return {"state": "failed", "error": f"its {STATUS} is lost", **unknown}
        if kind == "sweep":
            raise UserError(f"{run} is a sweep; give one of the runs in it, or use distlm report") from error
        reason = f"it has no {STATUS}" if run.exists() else "it does not exist"
        raise UserError(f"{run} is not a run folder: {reason}") from error
    if status["state"] == "running" and time.time() - status["heartbeat"] > LAPSE_SECONDS:
        status |= {"state": "failed", "error": "its process stopped without saving"}
    return status


def taken_name(folder: Folder) -> str | None:
    """Name anything in a folder without a manifest that a run would replace. A lease comes before that."""
    names = {BEST, CHECKPOINTS, CONFIG, METRICS, MIRRORS, EVALUATIONS, STATUS}
    with suppress(OSError, DamagedError):
        if "writer" in stored_status(folder):
            names.remove(STATUS)
    return next(filter(folder.exists, sorted(names)), None)


def read_config(run: Folder) -> dict[str, Any]:
    """Return the settings of the run's latest call, nested as in the schema."""
    try:
        config: dict[str, Any] = yaml.safe_load(run.get(CONFIG))
        dict(config["tracking"]["tags"])
    except (FileNotFoundError, yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{run / CONFIG} is missing or damaged; restore it from a copy") from error
    return config


def read_metrics(run: Folder, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
    """Return the complete rows from a byte offset on, and the offset after them."""
    content = LogFile(run, METRICS).read(offset)
    whole = content[: content.rfind(b"\n") + 1]
    rows = []
    for line in whole.splitlines():
        with suppress(ValueError):  # A power cut may have torn the line.
            rows.append(json.loads(line))
    return rows, offset + len(whole)


def as_lines(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


class LogFile:
    """A log file grows at its end. One process may write it, starting with `replace`, while others read it.

    An object store cannot append. There, new content goes into small objects in the folder `NAME.tail`, each
    named by its offset in the file. `consolidate` moves them into the file itself.
    """

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self._tail = folder, name, folder / f"{name}.tail"
        self._size, self._last_part = 0, b""

    @property
    def has_tail(self) -> bool:
        """Say whether this writer has left content outside the file itself."""
        return bool(self._last_part)

    def read(self, offset: int = 0) -> bytes:
        while True:
            parts, content = self._parts(), b""
            with suppress(FileNotFoundError):
                content = self._folder.get(self._name, offset)
            with suppress(FileNotFoundError):  # A part has gone, so the file itself now has its content.
                for part, following in zip(parts, [*parts[1:], "inf"], strict=False):
                    if int(part) <= (position := offset + len(content)) < float(following):
                        content += self._tail.get(part, position - int(part))
                return content

    def append(self, content: bytes) -> None:
        if self._folder.is_local:
            return self._folder.append(self._name, content)
        kept = self._last_part if len(self._last_part) < PART_BYTES else b""
        self._tail.put(f"{self._size - len(kept):015}", kept + content)
        self._size, self._last_part = self._size + len(content), kept + content

    def replace(self, content: bytes) -> None:
        self.consolidate()  # Otherwise a reader could join old parts to the new content.
        self._folder.put(self._name, content)
        self._size = len(content)

    def consolidate(self) -> None:
        if self._parts():
            self._folder.put(self._name, self.read())
            self._tail.delete("")
        self._last_part = b""

    def _parts(self) -> list[str]:
        return [name for name in self._tail.names() if name.isdecimal()]
