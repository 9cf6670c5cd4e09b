"""This module holds the code that runs inside a worker's Ray actor."""

import importlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray.experimental import internal_kv

from distlm.machine import keep_to_numa_node
from distlm.parallel.mesh import WorkerContext
from distlm.registry import PLUGINS, named_plugins
from distlm.runtime.connection import restore_home
from distlm.runtime.probes import CONNECT_SECONDS, Endpoint, accepts

HEARTBEAT_GROUP = "heartbeat"


class RayRendezvous:
    """Lets workers find one another through Ray's key-value store, which needs no extra process or port."""

    def __init__(self, name: str) -> None:
        self._namespace = f"distlm-{name}"

    def set(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self._namespace)

    def get(self, key: str) -> bytes | None:
        return internal_kv._internal_kv_get(key, namespace=self._namespace)

    def clear(self) -> None:
        internal_kv._internal_kv_del(b"", del_by_prefix=True, namespace=self._namespace)


class WorkerActor:
    """Hosts one worker. A call builds the worker, because an error in a constructor would lose its type."""

    _worker: Any = None
    _is_watching = False

    def stand_by(self, orphan_seconds: float) -> None:
        """Import what a worker needs, so that this process can soon take one's place."""
        self.start(orphan_seconds)
        for module in ("distlm.runtime.checks", "distlm.training.hogwild"):
            importlib.import_module(module)

    def start(self, orphan_seconds: float, place: tuple[int, int] | None = None) -> int:
        """Start watching the head node, choose the interface for collectives, and return the process id.

        `place` is this worker's number on its node, and the number of workers there.
        """
        if place:
            keep_to_numa_node(*place)
        if not self._is_watching:
            head = urlsplit(f"//{ray.get_runtime_context().gcs_address}")
            arguments, self._is_watching = ((head.hostname, head.port), orphan_seconds), True
            threading.Thread(target=_exit_when_orphaned, args=arguments, daemon=True).start()
        restore_home()
        # Left alone, gloo binds whatever the host's name resolves to.
        address = ray.util.get_node_ip_address()
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == address for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        return os.getpid()

    def build(self, make: Callable[[WorkerContext], Any], context: WorkerContext, plugins: list[str]) -> None:
        self._worker, os.environ[PLUGINS] = None, ",".join(dict.fromkeys(named_plugins() + plugins))
        self._worker = make(context)

    def call(self, action: Callable[[Any], Any]) -> Any:
        return action(self._worker)

    @ray.method(concurrency_group=HEARTBEAT_GROUP)
    def heartbeat(self) -> float:
        """Return how long the worker has waited for the others. Its own thread answers, even mid-step."""
        return float(getattr(self._worker, "waited_seconds", float)())


def new_actor(options: dict[str, Any]) -> Any:
    return ray.remote(concurrency_groups={HEARTBEAT_GROUP: 1})(WorkerActor).options(**options).remote()


def _exit_when_orphaned(head: Endpoint, seconds: float) -> None:
    """Exit once the head node has been unreachable for `seconds`, because Ray may take minutes to notice."""
    missed = 0
    while missed * CONNECT_SECONDS < seconds:
        started = time.monotonic()
        missed = 0 if accepts(head) else missed + 1
        time.sleep(max(0, started + CONNECT_SECONDS - time.monotonic()))
    os._exit(1)
