"""Workers as Ray actors in one placement group."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distlm.errors import DistlmError, Interrupted, OutOfMemory, UserError
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Seat
from distlm.runtime.cluster import REAL_HOME

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1.0
_STRATEGIES = {"packed": "PACK", "spread": "SPREAD"}


class _RayBoard:
    """Ray's own key-value store, so that finding one another takes no extra process or port."""

    def __init__(self, name: str) -> None:
        self._namespace = f"distlm-{name}"

    def post(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, namespace=self._namespace)

    def read(self, key: str) -> bytes | None:
        return internal_kv._internal_kv_get(key, namespace=self._namespace)

    def clear(self) -> None:
        internal_kv._internal_kv_del(b"", del_by_prefix=True, namespace=self._namespace)


class _Host:
    """The actor. It builds its worker in a call, since an error in a constructor would lose its type."""

    def locate(self) -> dict[str, Any]:
        if REAL_HOME in os.environ:
            os.environ["HOME"] = os.environ[REAL_HOME]  # where credentials for storage are
        address, node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        # Left alone, gloo binds whatever the host's name resolves to.
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == address for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        return {"node": socket.gethostname(), "node_id": node_id, "address": address, "pid": os.getpid()}

    def build(self, make: Callable[[Seat], Any], seat: Seat) -> None:
        self._worker = make(replace(seat, node=ray.get_runtime_context().get_node_id()))

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)


class RayCrew:
    def __init__(self, layout: Layout, actors: list[Any]) -> None:
        self.layout, self._actors = layout, actors
        self.members: list[dict[str, Any]] = []
        places = self._results([actor.locate.remote() for actor in actors])
        self.members = [{"rank": rank, **place} for rank, place in enumerate(places)]

    def build(self, make: Callable[[Seat], Any], board: _RayBoard) -> None:
        seats = (Seat(self.layout, rank, board) for rank in range(self.layout.workers))
        self._results(
            [actor.build.remote(make, seat) for actor, seat in zip(self._actors, seats, strict=True)]
        )

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self._results([actor.call.remote(method, *arguments) for actor in self._actors])

    def _results(self, calls: list[Any]) -> list[Any]:
        try:
            return list(ray.get(calls))  # fails as soon as any of them does
        except RayError as error:
            raise self._first_cause(calls) from error

    def _first_cause(self, calls: list[Any]) -> Exception:
        """One worker's failure breaks the others' collectives, so look past those errors."""
        ready, _ = ray.wait(calls, num_returns=len(calls), timeout=_GRACE_SECONDS)
        causes: list[tuple[int, int, Exception]] = []
        for rank, call in enumerate(calls):
            who = f"worker {rank}" + (f" on {self.members[rank]['node']}" if self.members else "")
            try:
                if call in ready:
                    ray.get(call)
            except RayError as error:
                precedence, cause = _explained(error, who)
                causes.append((precedence, rank, cause))
        return min(causes)[2]


def _explained(error: RayError, who: str) -> tuple[int, Exception]:
    """The error to show for a failed call, after how likely it is to be an echo of another's."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    what = f"{type(cause).__name__}: {str(cause).strip()}"
    if isinstance(cause, DistlmError):
        return 0, cause
    if shortage := OutOfMemory.behind(cause, who):
        return 0, shortage
    if cause is error:
        cure = "run the same command again to go on from the last checkpoint"
        return 1, DistlmError(f"{who} died ({type(error).__name__}); {cure}")
    return 3 if isinstance(cause, RuntimeError) else 2, DistlmError(
        f"{who} failed with {what.splitlines()[0]}"
    )


@contextmanager
def ray_crew(
    layout: Layout,
    placement: str,
    make: Callable[[Seat], Any],
    wait_seconds: float,
    signalled: Callable[[], bool],
) -> Iterator[RayCrew]:
    """Place the workers, on as few nodes as will hold them or on as many, and build one in each seat."""
    gpus = int(layout.device == "cuda")
    bundles = [{"CPU": layout.threads, "GPU": gpus}] * layout.workers
    group = ray.util.placement_group(bundles, strategy=_STRATEGIES[placement])
    board, actors = _RayBoard(group.id.hex()), []
    try:
        _await_placement(group, layout, wait_seconds, signalled)
        host = ray.remote(num_cpus=layout.threads, num_gpus=gpus)(_Host)
        for rank in range(layout.workers):
            bundle = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank)
            actors.append(host.options(scheduling_strategy=bundle).remote())
        crew = RayCrew(layout, actors)
        crew.build(make, board)
        board.clear()
        yield crew
    finally:
        for actor in actors:
            ray.kill(actor)
        ray.util.remove_placement_group(group)


def _await_placement(group: Any, layout: Layout, wait_seconds: float, signalled: Callable[[], bool]) -> None:
    deadline = time.monotonic() + wait_seconds
    while not group.wait(_POLL_SECONDS):
        if signalled():
            raise Interrupted("interrupted while waiting for the cluster")
        if time.monotonic() > deadline:
            kind = "GPU" if layout.device == "cuda" else "CPU"
            free, total = (each.get(kind, 0) for each in (ray.available_resources(), ray.cluster_resources()))
            raise UserError(
                f"the run needs {layout.workers} workers of {layout.threads} CPUs each, and after "
                f"{wait_seconds:g} s the cluster has {free:g} of {total:g} {kind}s free; "
                "use a smaller layout, or raise ray.wait_seconds"
            )
