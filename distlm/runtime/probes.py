"""These functions look at a node from inside. They import little, so that a task with one starts quickly."""

import hashlib
import os
import platform
import socket
import time
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import psutil

import distlm

Found = TypeVar("Found")
Endpoint = tuple[str, int]

CONNECT_SECONDS = 5.0
_BUSY_SHARE = 0.02  # Ray's own threads use less than this share of a core in a process that is stuck.


def answer() -> None:
    """Do nothing, which shows that the node can run a task."""


def is_stalled(pid: int, seconds: float) -> bool:
    """Watch a process for a while, and say whether it has neither computed nor waited for a core."""
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    is_idle = sum(process.cpu_times()[:2]) - before < _BUSY_SHARE * seconds
    return is_idle and process.status() != psutil.STATUS_RUNNING


@cache
def versions() -> dict[str, str]:
    """Return this node's versions. Ray checks its own, and CPU and CUDA builds of torch count as the same."""
    root, digest = Path(distlm.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        if path.parent.name != "conf":
            digest.update(path.read_bytes())
    libraries = {name: metadata.version(name).partition("+")[0] for name in ("torch", "numpy", "pyarrow")}
    python = ".".join(platform.python_version_tuple()[:2])
    return {"distlm": f"{distlm.__version__} (code {digest.hexdigest()[:8]})", "Python": python, **libraries}


def differences(theirs: dict[str, str], drivers: dict[str, str]) -> list[str]:
    """Describe each difference between the `versions` of a node and those of the driver."""
    return [
        f"has {name} {theirs[name]}, and the driver {mine}; install the same on both"
        for name, mine in drivers.items()
        if theirs[name] != mine
    ]


def gloo_address() -> str:
    """Return the address at which gloo would listen."""
    if not (name := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]):
        return socket.gethostbyname(socket.gethostname())
    for family in (socket.AF_INET, socket.AF_INET6):
        for found in psutil.net_if_addrs().get(name, []):
            if found.family == family:
                return str(found.address)
    raise OSError(f"there is no interface {name} with an address")


def accepts(endpoint: Endpoint) -> bool:
    try:
        socket.create_connection(endpoint, CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def within(seconds: float, condition: Callable[[], Found], pause: float = 0.02) -> Found:
    """Poll until the condition holds or the time is up, and return its last value."""
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return found
