"""What runs inside a Ray actor."""

import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray.experimental import internal_kv

from distlm.parallel.mesh import WorkerContext
from distlm.runtime.connection import restore_home

_LOOK_SECONDS = 5.0


class RayRendezvous:
    """Ray's own key-value store, so that finding one another takes no extra process or port."""

    def __init__(self, name: str) -> None:
        self._namespace = f"distlm-{name}"

    def set(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self._namespace)

    def get(self, key: str) -> bytes | None:
        return internal_kv._internal_kv_get(key, namespace=self._namespace)

    def clear(self) -> None:
        internal_kv._internal_kv_del(b"", del_by_prefix=True, namespace=self._namespace)


class WorkerActor:
    """The actor. It builds its worker in a call, since an error in a constructor would lose its type."""

    _worker: Any = None

    def start(self, orphan_seconds: float) -> int:
        """Returns its process id."""
        head = urlsplit(f"//{ray.get_runtime_context().gcs_address}")
        threading.Thread(
            target=_end_without, args=((head.hostname, head.port), orphan_seconds), daemon=True
        ).start()
        restore_home()
        # Left alone, gloo binds whatever the host's name resolves to.
        address = ray.util.get_node_ip_address()
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == address for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        return os.getpid()

    def build(self, make: Callable[[WorkerContext], Any], context: WorkerContext) -> None:
        self._worker = None
        self._worker = make(replace(context, node=ray.get_runtime_context().get_node_id()))

    def call(self, action: Callable[[Any], Any]) -> Any:
        return action(self._worker)

    def heartbeat(self) -> float:
        """Answered by a thread of its own: how long the worker has been waiting for others."""
        return float(getattr(self._worker, "waited_seconds", float)())


def _end_without(head: tuple[str, int], seconds: float) -> None:
    """Where the head vanishes without closing its connections, Ray keeps actors alive for minutes."""
    missed = 0
    while missed * _LOOK_SECONDS < seconds:
        started = time.monotonic()
        try:
            socket.create_connection(head, _LOOK_SECONDS).close()
            missed = 0
        except OSError:
            missed += 1
        time.sleep(max(0, started + _LOOK_SECONDS - time.monotonic()))
    os._exit(1)
