"""This connects to the user's Ray cluster, or starts a private Ray that lives as long as the command."""

import faulthandler
import logging
import os
import resource
import secrets
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

from distlm.config.schema import RayConfig
from distlm.environment import random_state_kept, variables
from distlm.errors import UserError
from distlm.runtime.reaper import reaper
from distlm.store.folder import redact

_REAL_HOME = "DISTLM_REAL_HOME"
_LONGEST_TEMP_BYTES = 20  # The paths of Ray's sockets add up to 80 bytes to it, and may have 107 in all.
_CONNECT_SECONDS = 10
_SET_BY_RAY = "PYTHONBREAKPOINT", "RAY_AUTH_MODE", "RAY_CLIENT_MODE"
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def address_of(config: RayConfig) -> str:
    """Return the address of the user's cluster, or "local" if there is none."""
    return _host_address() or config.address or os.environ.get("RAY_ADDRESS") or "local"


def _host_address() -> str | None:
    """Return the address of any cluster that the host program has joined, as a process can join only one."""
    ray = sys.modules.get("ray")
    return str(ray.get_runtime_context().gcs_address) if ray and ray.is_initialized() else None


def restore_home() -> None:
    """Point HOME back at the user's home in a private Ray's worker, because storage credentials are there."""
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[_REAL_HOME]


@contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[None]:
    """Start a Ray that listens only on loopback, talks to nobody, and leaves no process or file behind."""
    parent = tempfile.gettempdir()
    is_short = len(os.fsencode(parent)) <= _LONGEST_TEMP_BYTES
    scratch = Path(tempfile.mkdtemp(prefix="dlm", dir=parent if is_short else "/tmp"))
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
    with reaper(scratch) as adopt, _process_restored():
        import ray

        from distlm.runtime import ray_patches

        started: list[subprocess.Popen] = []
        with variables(guards), ray_patches.on_this_machine():
            ray_patches.forget_token()
            try:
                with ray_patches.lean_start(private_home, started):
                    ray.init(
                        address="local",
                        num_cpus=cpus,
                        num_gpus=gpus,
                        include_dashboard=False,
                        object_store_memory=100 * 2**20,  # tensors do not pass through it
                        _temp_dir=str(scratch / "ray"),  # Ray makes its own folder world-writable.
                        **_QUIET,
                    )
                adopt(started)
                yield
            finally:
                adopt(started)
                with random_state_kept():
                    ray.shutdown(wait_for_processes=True)
                ray_patches.forget_token()


@contextmanager
def _process_restored() -> Iterator[None]:
    """Undo what importing Ray and `ray.init` do to this process, and `ray.shutdown` leaves as it is."""
    hook, handles_faults = sys.excepthook, faulthandler.is_enabled()
    open_files, ray_log = resource.getrlimit(resource.RLIMIT_NOFILE), logging.getLogger("ray")
    level = ray_log.level or logging.INFO  # Importing Ray sets it to INFO.
    try:
        with variables({name: os.environ.get(name) for name in _SET_BY_RAY}):
            yield
    finally:
        sys.excepthook = hook
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
        ray_log.setLevel(level)
        if not handles_faults:
            faulthandler.disable()


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Join a cluster for a while. One that the host program has joined stays joined."""
    with _process_restored(), nullcontext() if _host_address() else _connected(address):
        yield


@contextmanager
def _connected(address: str) -> Iterator[None]:
    _check_reachable(address)
    import ray

    from distlm.runtime import ray_patches

    ray_patches.forget_token()
    try:
        with ray_patches.unobtrusive_init():
            ray.init(address=address, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot join the Ray cluster at ray.address={address}: {reason}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Refuse a wrong address at once, because Ray would retry it for minutes."""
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
