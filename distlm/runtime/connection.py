"""A connection to Ray: to the user's cluster, or to a private one that lives as long as the run."""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

from distlm.config.schema import RayConfig
from distlm.errors import UserError
from distlm.runtime.reaper import reaper
from distlm.store.folder import redact

_REAL_HOME = "DISTLM_REAL_HOME"
_LONGEST_TEMP_PATH = 20  # Ray's sockets go below it, and a socket's path has 107 bytes
_CONNECT_SECONDS = 10
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def address_of(config: RayConfig) -> str:
    """Of the user's cluster, or "local"."""
    return _callers() or config.address or os.environ.get("RAY_ADDRESS") or "local"


def _callers() -> str | None:
    """The cluster that the program around distlm has joined. A process can be in one only."""
    ray = sys.modules.get("ray")
    return str(ray.get_runtime_context().gcs_address) if ray and ray.is_initialized() else None


def restore_home() -> None:
    """In a worker of an embedded Ray. The user's home is where credentials for storage are."""
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[_REAL_HOME]


@contextmanager
def embedded(cpus: int, gpus: int) -> Iterator[None]:
    """A Ray that listens on loopback, talks to nobody, and leaves no process or file behind."""
    parent = tempfile.gettempdir()
    scratch = Path(
        tempfile.mkdtemp(prefix="dlm", dir=parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp")
    )
    # A head asks cloud metadata addresses where it is, unless its home folder holds this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    private_home = {"HOME": str(scratch), _REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
    guards = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every Ray service on loopback, on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_worker_niceness": "0",  # at Ray's 15, any other program would starve the workers
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with reaper(scratch) as adopt, patch.dict(os.environ, guards):
        import ray  # reads some of the guards as it is imported

        from distlm.runtime import ray_patches

        ray_patches.stay_on_loopback()
        ray_patches.forget_token()
        try:
            with patch.dict(os.environ, private_home), ray_patches.lean_start():
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=100 * 2**20,  # tensors do not pass through it
                    _temp_dir=str(scratch),
                    **_QUIET,
                )
            adopt()
            yield
        finally:
            adopt()
            ray.shutdown(wait_for_processes=True)


@contextmanager
def joined(address: str) -> Iterator[tuple[int, int, int]]:
    """A connection to a running cluster. Yields how many nodes have CPUs, and the free CPUs and GPUs."""
    with nullcontext() if _callers() else _connected(address):
        import ray

        free = ray.available_resources()
        nodes = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
        yield nodes, int(free.get("CPU", 0)), int(free.get("GPU", 0))


@contextmanager
def _connected(address: str) -> Iterator[None]:
    _check_reachable(address)
    import ray

    from distlm.runtime import ray_patches

    ray_patches.forget_token()
    try:
        with ray_patches.without_error_echo():
            ray.init(address=address, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot join the Ray cluster at ray.address={address}: {reason}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself retries a wrong address for minutes."""
    if address == "auto":
        return
    cure = "give the head's HOST:PORT or auto, and run this on a node of the cluster"
    if "://" in address:
        raise UserError(f"ray.address={redact(address)} is a client or dashboard address; {cure}")
    try:
        parts = urlsplit(f"//{address}")
        if parts.port is None:
            raise ValueError("it has no port")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise UserError(f"cannot reach ray.address={address} ({error}); {cure}") from error
