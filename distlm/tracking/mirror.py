"""Start and stop the process that copies a run folder to MLflow, while the run trains or afterwards.

It is a separate process so that a slow import, a dead server or a crash there cannot hold up a step, and so
that it can still mark the run as failed when the trainer is killed.
"""

import json
import logging
import os
import shlex
import socket
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from distlm.config.schema import TrackingConfig
from distlm.errors import DamagedError, DistlmError, UserError
from distlm.store.folder import Folder, redact
from distlm.store.run_folder import CONFIG, MIRRORS, read_config, read_status

SQLITE = "sqlite:///"
PARENT_TAG = "mlflow.parentRunId"
WARNING = "warning: "
"""The process starts a line with this to have it logged here. The rest of its output is its answer."""
_SERVER_WAIT_SECONDS = 9
_LOCAL_WAIT_SECONDS = 60
_MODEL_WAIT_SECONDS = 900
# A scheduler signals every process of a job, and this one has to outlast the trainer's save.
_START = """
import runpy, signal
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
runpy.run_module("distlm.tracking.sender", run_name="__main__")
"""
_IN_A_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"

log = logging.getLogger(__name__)


class _Sender:
    def __init__(self, action: str, folder: Folder, config: TrackingConfig, **request: Any) -> None:
        self.uri = tracking_uri(folder, config)
        if _IN_A_JOB in os.environ:
            _warn_if_on_this_node(redact(self.uri))
        request |= {
            "action": action,
            "folder": folder.location,
            "uri": self.uri,
            "experiment": config.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "distlm",
            "name": config.run_name or Path(redact(folder.location).partition("?")[0]).name,
            "tags": dict(config.tags),
            "log_model": config.wants_model,
            "register_as": config.register_as,
        }
        http_limits = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,  # Any user of the machine could read arguments.
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**http_limits, **os.environ, "MLFLOW_DISABLE_TELEMETRY": "true"},
            start_new_session=True,  # Ctrl-C must not reach it.
        )
        self._retry_command = "the same command" if request.get("results") else f"`distlm sync {folder}`"
        self._send_line(json.dumps(request))

    def close(self, seconds: float | None = None) -> bool:
        """Give the process a bounded time to finish. Return whether it did, and warn if it did not."""
        default = _LOCAL_WAIT_SECONDS if self.uri.startswith(SQLITE) else _SERVER_WAIT_SECONDS
        try:
            self.finish(seconds or default)
        except DistlmError as error:
            log.warning("%s", error)
            return False
        return True

    def finish(self, seconds: float | None) -> str:
        """Wait for the process and return its answer. Raise if it fails or runs out of time."""
        try:
            answer = self._process.communicate(timeout=seconds)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            answer = f"no answer in {seconds} s"
        finally:
            self._process.kill()
            self._process.wait()
        lines = answer.splitlines()
        for line in dict.fromkeys(line for line in lines if line.startswith(WARNING)):
            log.warning("%s", redact(line.removeprefix(WARNING)))
        answer = " ".join(line for line in lines if not line.startswith(WARNING))
        if self._process.returncode:
            reason = textwrap.shorten(redact(answer), 200)
            cure = f"when it is back, {self._retry_command} sends the rest"
            raise DistlmError(f"MLflow at {redact(self.uri)} is not up to date: {reason}; {cure}")
        return answer

    def _send_line(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()


class Mirror(_Sender):
    """A mirror follows a training run until it is closed, and then sends the run's final state."""

    def __init__(self, run: Folder, config: TrackingConfig, attempt: str) -> None:
        super().__init__("follow", run, config, attempt=attempt)

    def follow(self) -> None:
        """Tell the process that the metrics file was cut back to a checkpoint, and now only grows."""
        self._send_line("follow")


def send_measured(folder: Folder, config: TrackingConfig, shown: Folder | None) -> None:
    """Add the evaluations of a run or of a sweep's runs, and any report. A failure only gives a warning."""
    _Sender("measured", folder, config, shown=shown and shown.location).close()


def send_model(run: Folder, config: TrackingConfig) -> None:
    """Log and register a finished run's model. A failure only gives a warning."""
    log.info("sending the model to MLflow")
    _Sender("run", run, config).close(_MODEL_WAIT_SECONDS)


def publish_group(
    folder: Folder,
    config: TrackingConfig,
    state: str,
    settings: dict[str, Any],
    results: Sequence[dict[str, Any]] = (),
    required: bool = False,
    shown: Folder | None = None,
) -> str | None:
    """Record a sweep or a benchmark as a parent run, and return its id if the store has it.

    Each result becomes a child run, from its `key`, `name`, `state`, `settings` and `metrics`. With
    `required`, there is no time limit, and a failure is an error instead of a warning. The tables and
    plots in the folder `shown` become the parent's artifacts.
    """
    if not config.enabled:
        return None
    where = shown and shown.location
    sender = _Sender("group", folder, config, state=state, settings=settings, results=results, shown=where)
    if required:
        sender.finish(None)
    else:
        sender.close()
    return mirrored_ids(folder).get(redact(sender.uri))


def sync(folder: Folder, asked: TrackingConfig) -> tuple[TrackingConfig, int]:
    """Send a run, or a sweep's runs. Return the settings used, and how many rows MLflow lacked."""
    if not asked.enabled:
        raise UserError("sync sends a run to MLflow, which tracking.enabled=false forbids; drop it")
    is_sweep = folder.is_folder() and folder.kind() == "sweep"
    names = folder.names() if is_sweep else []
    runs = [folder / name for name in names if folder.is_file(f"{name}/{CONFIG}")]
    states = {read_status(run)["state"] for run in (runs if is_sweep else [folder])}
    if "running" in states:
        raise UserError(f"{folder} is running, and its trainer sends it; sync it when it has stopped")
    if not runs:
        config = _sync_settings(folder, asked, nested=True)
        return config, _send_run(folder, config)

    config = _sync_settings(runs[0], asked, nested=False)
    config = replace(config, uri=tracking_uri(folder, config))
    state = next(worst for worst in ("failed", "paused", "finished") if worst in states)
    parent = publish_group(folder, config, state, {}, required=True, shown=folder)
    nested = replace(config, run_name=None, tags=config.tags | {PARENT_TAG: str(parent)})
    return config, sum(_send_run(run, nested) for run in runs)


def send_results(folder: Folder, shown: Folder | None = None) -> None:
    """Bring MLflow up to date with what was measured of a run or a sweep, if it was tracked."""
    places = (folder, *(folder / name for name in folder.names()))
    runs = (place for place in places if place.is_folder() and place.is_file(CONFIG))
    if mirrored_ids(folder) and (run := next(runs, None)):
        stored = read_config(run)["tracking"]
        config = TrackingConfig(uri=None if "***" in (stored["uri"] or "") else stored["uri"])
        if stored["enabled"] and redact(tracking_uri(folder, config)) in mirrored_ids(folder):
            send_measured(folder, config, shown)


def _sync_settings(run: Folder, asked: TrackingConfig, nested: bool) -> TrackingConfig:
    """Return the tracking settings given now, filled in from those that the run was trained with."""
    stored = read_config(run)["tracking"]
    if not asked.uri and "***" in (stored["uri"] or ""):
        raise UserError(f"{run} does not keep the credentials of {stored['uri']}; give tracking.uri again")
    if not nested or (asked.uri and redact(tracking_uri(run, asked)) != stored["uri"]):
        stored["tags"].pop(PARENT_TAG, None)  # The parent's id is valid only in the run's original store.
    return TrackingConfig(
        uri=asked.uri or stored["uri"],
        experiment=asked.experiment or stored["experiment"],
        run_name=asked.run_name or stored["run_name"],
        tags=stored["tags"] | asked.tags,
        log_model=asked.log_model or stored["log_model"],
        register_as=asked.register_as or stored["register_as"],
    )


def _send_run(run: Folder, config: TrackingConfig) -> int:
    """Send what MLflow lacks of a stopped run, with no time limit. Return the number of rows sent."""
    return int(_Sender("run", run, config).finish(None))


def tracking_uri(run: Folder, config: TrackingConfig) -> str:
    """Return the requested store, or else a local one that has the run, or else the user's default."""
    if uri := config.uri or os.environ.get("MLFLOW_TRACKING_URI"):
        return SQLITE + os.path.abspath(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else uri
    for uri in mirrored_ids(run):
        if uri.startswith(SQLITE) and Path(uri.removeprefix(SQLITE)).is_file():
            return uri
    data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return f"{SQLITE}{data_home.absolute() / 'distlm/mlflow.db'}"


@cache
def _warn_if_on_this_node(uri: str) -> None:
    parts = urlsplit(uri)
    addresses = [each.address for interface in psutil.net_if_addrs().values() for each in interface]
    own_names = ["localhost", socket.gethostname(), *addresses]
    if parts.scheme in ("", "file", "sqlite") or parts.hostname in own_names:
        log.warning(
            "this job tracks to %s, on its own head, which is lost with the cluster; "
            "set tracking.uri to an MLflow server elsewhere, or use distlm sync afterwards",
            uri,
        )


def mirrored_ids(run: Folder) -> dict[str, str]:
    """Return the run's id in each store that it has been sent to."""
    try:
        return dict(run.get_json(MIRRORS))
    except (FileNotFoundError, DamagedError):
        return {}


def how_to_open(run: Folder, config: TrackingConfig) -> str | None:
    """Return the address or the command that shows the run, if it has reached MLflow."""
    uri = redact(tracking_uri(run, config))
    if not config.enabled or uri not in mirrored_ids(run):
        return None
    if uri.startswith("http"):
        return uri
    beside = Path(sys.executable).with_name("mlflow")
    program = "mlflow" if str(beside.parent) in os.get_exec_path() or not beside.exists() else str(beside)
    return shlex.join([program, "ui", "--backend-store-uri", uri])
