"""Workers as Ray actors: calling them, watching them, and finding which one failed first."""

import math
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from distlm.errors import ClusterError, DistlmError, Interrupted, OutOfMemory, Unreachable, WorkerLost
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import WorkerContext
from distlm.runtime.placement import Place
from distlm.runtime.worker_actor import RayRendezvous, WorkerActor
from distlm.training.group import Result

_TICK_SECONDS = 1.0
_START_SECONDS = 300.0  # a node may have a runtime environment to fetch, and torch to read from a cold disk
_IMPORT_FAULT = re.compile(r"(?:ModuleNotFound|Import)Error: .*")
_ORPHAN_SILENCES = 3
_WATCH = "watch"


class ActorGroup:
    def __init__(self, layout: Layout, places: Sequence[Place], silence_seconds: float) -> None:
        self.layout, self._silence_seconds = layout, silence_seconds
        nodes = {node["NodeID"]: node for node in ray.nodes()}
        self.members: list[dict[str, Any]] = [
            {
                "rank": rank,
                "node": nodes[place.node_id]["NodeManagerHostname"],
                "node_id": place.node_id,
                "address": nodes[place.node_id]["NodeManagerAddress"],
            }
            for rank, place in enumerate(places)
        ]
        host = ray.remote(concurrency_groups={_WATCH: 1})(WorkerActor)
        self._actors = [host.options(**place.options).remote() for place in places]

    def start(self, signalled: Callable[[], bool]) -> None:
        calls = [actor.start.remote(_ORPHAN_SILENCES * self._silence_seconds) for actor in self._actors]
        deadline = time.monotonic() + _START_SECONDS
        while (pids := self._within_a_tick(calls)) is None:
            if signalled():
                raise Interrupted("stopped while the workers started; run the same command again")
            if time.monotonic() > deadline:
                raise WorkerLost(f"{self.who(_unfinished(calls)[0])} did not start in {_START_SECONDS:g} s")
        for member, pid in zip(self.members, pids, strict=True):
            member["pid"] = pid

    def build(self, make: Callable[[WorkerContext], Any]) -> "ActorGroup":
        rendezvous = RayRendezvous(uuid.uuid4().hex)
        contexts = (WorkerContext(self.layout, rank, rendezvous) for rank in range(self.layout.workers))
        self._results(
            [actor.build.remote(make, context) for actor, context in zip(self._actors, contexts, strict=True)]
        )
        rendezvous.clear()
        return self

    def call(self, action: Callable[[Any], Result], seconds: float = math.inf) -> list[Result]:
        return self._results([actor.call.remote(action) for actor in self._actors], seconds)

    def end(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def node_of(self, rank: int) -> str:
        return "{node} ({address})".format(**self.members[rank])

    def who(self, rank: int) -> str:
        return f"worker {rank} on {self.node_of(rank)}"

    def _results(self, calls: list[Any], seconds: float = math.inf) -> list[Any]:
        deadline = time.monotonic() + seconds
        while (results := self._within_a_tick(calls)) is None:
            waited, busy = self._poll_heartbeats(), _unfinished(calls)
            if busy and time.monotonic() > deadline:
                raise WorkerLost(f"{self.who(busy[0])} has not finished after {seconds:g} s")
            if busy and min(waited[rank] for rank in busy) > self._silence_seconds:
                nodes = " and ".join(dict.fromkeys(map(self.node_of, range(len(calls)))))
                raise WorkerLost(
                    f"{self.who(busy[0])} has heard nothing from the others for {self._silence_seconds:g} s, "
                    f"though all are alive: a link between {nodes} is down"
                )
        return results

    def _within_a_tick(self, calls: list[Any]) -> list[Any] | None:
        try:
            return list(ray.get(calls, timeout=_TICK_SECONDS))  # fails as soon as any of them does
        except GetTimeoutError:
            return None
        except RayError as error:
            raise self._first_cause(calls) from error

    def _poll_heartbeats(self) -> list[float]:
        """How long each has waited for the others. It counts ticks, so a suspended driver blames nobody."""
        heartbeats = [actor.heartbeat.options(concurrency_group=_WATCH).remote() for actor in self._actors]
        for _ in range(math.ceil(self._silence_seconds / _TICK_SECONDS)):
            if (waited := self._within_a_tick(heartbeats)) is not None:
                return waited
        if silent := _unfinished(heartbeats):
            raise WorkerLost(f"{self.who(silent[0])} has not answered for {self._silence_seconds:g} s")
        return self._poll_heartbeats()

    def _first_cause(self, calls: list[Any]) -> Exception:
        """One worker's failure breaks the others' collectives, so look past those errors."""
        ready, _ = ray.wait(calls, num_returns=len(calls), timeout=_TICK_SECONDS)
        causes: list[tuple[int, int, Exception]] = []
        for rank, call in enumerate(calls):
            try:
                if call in ready:
                    ray.get(call)
            except RayError as error:
                precedence, cause = self._explained(error, rank)
                causes.append((precedence, rank, cause))
        precedence, _, cause = min(causes)
        if precedence > 1 and len(ready) < len(calls):
            self._poll_heartbeats()  # Ray is slower to notice a lost node than gloo is
        return cause

    def _explained(self, error: RayError, rank: int) -> tuple[int, Exception]:
        """The error to show for a failed call, after how likely it is to be an echo of another's."""
        cause, who = error.cause if isinstance(error, RayTaskError) else error, self.who(rank)
        if isinstance(cause, Unreachable):
            return 0, WorkerLost(f"{who}: {cause}")
        if isinstance(cause, DistlmError):
            return 0, cause
        if shortage := OutOfMemory.behind(cause, who):
            return 0, shortage
        if found := _IMPORT_FAULT.search(str(error)):
            cure = "install the same distlm on every node, or use distlm submit"
            fault = f"{self.node_of(rank)} cannot run distlm ({found[0]}); {cure}"
            return 0, ClusterError(fault, [self.members[rank]["node_id"]])
        if cause is error:
            return 1, WorkerLost(f"{who} died")
        what = f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0]
        return 3 if isinstance(cause, RuntimeError) else 2, WorkerLost(f"{who} failed with {what}")


def _unfinished(calls: list[Any]) -> list[int]:
    _, waiting = ray.wait(calls, num_returns=len(calls), timeout=0)
    return sorted(map(calls.index, waiting))


@contextmanager
def actor_group(
    layout: Layout, places: Sequence[Place], silence_seconds: float, signalled: Callable[[], bool]
) -> Iterator[ActorGroup]:
    group = ActorGroup(layout, places, silence_seconds)
    try:
        group.start(signalled)
        yield group
    finally:
        group.end()
