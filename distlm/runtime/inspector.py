"""This module runs in an actor in place of a worker, and tests what a worker would need of its node."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from distlm.data.dataset import Dataset
from distlm.errors import DistlmError
from distlm.machine import total_bytes
from distlm.model.devices import gpu_fault
from distlm.parallel.mesh import Mesh, WorkerContext
from distlm.runtime.versions import versions
from distlm.store.folder import Folder

MARKER = "driver"
_CONNECT_SECONDS = 5.0
_VISIBLE_SECONDS = 5.0  # a network file system may be slow to show another node's file

Endpoint = tuple[str, int]


class Inspector:
    """A method that looks for a fault returns it as text, or None."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    def versions(self) -> dict[str, str]:
        return versions()

    def memory_bytes(self) -> int:
        return total_bytes()

    def gpu_fault(self, precision: str) -> str | None:
        return gpu_fault(precision)

    def read_data(self, folder: Folder, fingerprint: str) -> str | None:
        try:
            data = Dataset(folder)
            if data.fingerprint != fingerprint:
                return "it finds other data there"
            names = set(folder.names())
            for split in data.manifests[0]["splits"].values():
                if missing := [shard["file"] for shard in split["shards"] if shard["file"] not in names]:
                    return f"{missing[0]} is missing there"
            data.counts()
        except (OSError, DistlmError) as error:
            return _reason(error)
        return None

    def answer_marker(self, folder: Folder) -> str | None:
        """Wait for the driver's marker file, and write one beside it for the driver to find."""
        try:
            if not eventually(lambda: MARKER in folder.names()):
                return "it does not see what the driver wrote there"
            folder.put(str(self._context.rank), b"\n")
        except (OSError, DistlmError) as error:
            return _reason(error)
        return None

    def listen(self) -> Endpoint | str:
        """Listen at the address that gloo would use. Return the endpoint, or the reason for a failure."""
        try:
            address = _gloo_address()
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._server = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            return str(error)
        return address, self._server.getsockname()[1]

    def reach(self, endpoints: Sequence[Endpoint]) -> list[bool]:
        with ThreadPoolExecutor(min(len(endpoints), 256)) as threads:
            return list(threads.map(_accepts, endpoints))

    def connect(self) -> None:
        """Run one real collective along each axis of the mesh."""
        mesh = Mesh.connect(self._context)
        total = mesh.data.sum(mesh.vocab.sum(torch.ones(1, device=self._context.layout.device))).item()
        if total != self._context.layout.workers:
            raise RuntimeError(f"a sum over {self._context.layout.workers} workers came to {total}")


def eventually(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _gloo_address() -> str:
    if not (name := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]):
        return socket.gethostbyname(socket.gethostname())
    for family in (socket.AF_INET, socket.AF_INET6):
        for each in psutil.net_if_addrs().get(name, []):
            if each.family == family:
                return str(each.address)
    raise OSError(f"there is no interface {name} with an address")


def _accepts(endpoint: Endpoint) -> bool:
    try:
        socket.create_connection(endpoint, _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _reason(error: Exception) -> str:
    """Return an error's message without its cure, which was written for a run on one machine."""
    return str(error).rpartition("; ")[0] or str(error)
