"""This runs a worker group as Ray actors, watches their heartbeats, and finds which worker failed first.

It also keeps the spare actors with which the next group starts.
"""

import math
import os
import re
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from distlm.errors import ClusterError, DistlmError, Interrupted, OutOfMemory, Unreachable, WorkerLost
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import WorkerContext
from distlm.registry import named_plugins
from distlm.runtime import probes
from distlm.runtime.group import Result
from distlm.runtime.placement import Slot, on_node, probe_on
from distlm.runtime.worker_actor import RayRendezvous, new_actor

_POLL_SECONDS = 1.0
_START_SECONDS = 300.0  # a node may have a runtime environment to fetch, and torch to read from a cold disk
_IMPORT_ERROR = re.compile(r"(?:ModuleNotFound|Import)Error: .*")
_NCCL_CAUSE, _VISIBLE = re.compile(r"Last error:\s*(.+)"), "CUDA_VISIBLE_DEVICES"
_ORPHAN_TIMEOUTS = 3  # a worker exits after this many silence timeouts without the head node
_PATIENT_SHARE, _WATCHED_SHARE = 0.1, 0.15  # of the silence timeout: before a process is watched, and then
_FIRST_DELAY_SECONDS, _LATER_DELAY_SECONDS = 10.0, 2.0  # A short run starts none.
_MOST_ON_A_NODE = 4  # Each takes about 250 MiB.
_ANSWER_SECONDS = 1.0


class _Spare(NamedTuple):
    actor: Any
    loaded: Any


class Standby:
    """Standby actors have imported torch and wait to replace a run's workers, which halves a restart's time.

    They reserve no CPU. A group's placement group does that, whichever processes its workers run in.
    """

    def __init__(self) -> None:
        self._spares = defaultdict[str, list[_Spare]](list)
        self._delay_seconds = _FIRST_DELAY_SECONDS

    def fill(self, nodes: Sequence[str], group_started: float, orphan_seconds: float) -> None:
        """Keep a spare for each worker, given its node, once the group has worked for a while."""
        wanted = Counter(nodes)
        if time.monotonic() - group_started < self._delay_seconds or max(wanted.values()) > _MOST_ON_A_NODE:
            return
        for node in {*wanted, *self._spares}:
            while len(self._spares[node]) > wanted[node]:
                ray.kill(self._spares[node].pop().actor)
            while len(self._spares[node]) < wanted[node]:
                actor = new_actor(on_node(node).options)
                self._spares[node].append(_Spare(actor, actor.stand_by.remote(orphan_seconds)))

    def take(self, node: str) -> Any | None:
        """Return a spare on the node that is still loading or that answers, if there is one."""
        while self._spares[node]:
            actor, loaded = self._spares[node].pop()
            self._delay_seconds = _LATER_DELAY_SECONDS
            if not ray.wait([loaded], timeout=0)[0]:
                return actor
            try:
                ray.get(actor.heartbeat.remote(), timeout=_ANSWER_SECONDS)
            except (RayError, GetTimeoutError):
                ray.kill(actor)
            else:
                return actor
        return None

    def close(self) -> None:
        for spares in self._spares.values():
            while spares:
                ray.kill(spares.pop().actor)


class ActorGroup:
    def __init__(
        self, layout: Layout, slots: Sequence[Slot], silence_seconds: float, standby: Standby | None
    ) -> None:
        self.layout, self._silence_seconds, self._standby = layout, silence_seconds, standby
        self._started = math.inf
        nodes = {node["NodeID"]: node for node in ray.nodes()}
        self.members: list[dict[str, Any]] = [
            {
                "rank": rank,
                "node": nodes[slot.node_id]["NodeManagerHostname"],
                "node_id": slot.node_id,
                "address": nodes[slot.node_id]["NodeManagerAddress"],
            }
            for rank, slot in enumerate(slots)
        ]
        self._actors = [(standby and standby.take(slot.node_id)) or new_actor(slot.options) for slot in slots]

    @property
    def node_ids(self) -> list[str]:
        """Return Ray's id of each worker's node, by rank."""
        return [member["node_id"] for member in self.members]

    def start(self, signalled: Callable[[], bool]) -> None:
        nodes, calls = self.node_ids, []
        for rank, (actor, node) in enumerate(zip(self._actors, nodes, strict=True)):
            place = (nodes[:rank].count(node), nodes.count(node)) if self.layout.device == "cpu" else None
            calls.append(actor.start.remote(_ORPHAN_TIMEOUTS * self._silence_seconds, place))
        deadline = time.monotonic() + _START_SECONDS
        while (pids := self._poll(calls)) is None:
            if signalled():
                raise Interrupted("stopped while the workers started; run the same command again")
            if time.monotonic() > deadline:
                late = self.describe(_unfinished(calls)[0])
                raise WorkerLost(f"{late} did not start in {_START_SECONDS:g} s")
        for member, pid in zip(self.members, pids, strict=True):
            member["pid"] = pid
        if self.layout.device == "cuda":
            self._show_gpus()
        self._started = time.monotonic()

    def _show_gpus(self) -> None:
        """Show each worker its own GPU first, and then those of the others on its node.

        Ray hides them. NCCL would then take peer access for granted, and fail on cards that lack it.
        """
        owned, calls = self.call(lambda _: os.environ.get(_VISIBLE, "")), []
        for actor, node, own in zip(self._actors, self.node_ids, owned, strict=True):
            near = (gpu for gpu, where in zip(owned, self.node_ids, strict=True) if where == node)
            shown = {_VISIBLE: ",".join(dict.fromkeys([own, *near]))}
            calls.append(actor.call.remote(lambda _, shown=shown: os.environ.update(shown)))
        self._wait_for(calls)

    def build(self, make: Callable[[WorkerContext], Any]) -> "ActorGroup":
        rendezvous = RayRendezvous(uuid.uuid4().hex)
        contexts = (WorkerContext(self.layout, rank, rendezvous) for rank in range(self.layout.workers))
        placed = zip(self._actors, contexts, strict=True)
        self._wait_for([actor.build.remote(make, context, named_plugins()) for actor, context in placed])
        rendezvous.clear()
        return self

    def call(self, action: Callable[[Any], Result], seconds: float = math.inf) -> list[Result]:
        results = self._wait_for([actor.call.remote(action) for actor in self._actors], seconds)
        if self._standby:
            self._standby.fill(self.node_ids, self._started, _ORPHAN_TIMEOUTS * self._silence_seconds)
        return results

    def silent_nodes(self) -> set[str]:
        """Return the nodes on which no worker answers, and none is known to have died."""
        heartbeats = [actor.heartbeat.remote() for actor in self._actors]
        ready, _ = ray.wait(heartbeats, num_returns=len(heartbeats), timeout=_POLL_SECONDS / 4)
        return set(self.node_ids) - {self.node_ids[heartbeats.index(each)] for each in ready}

    def end(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def node_of(self, rank: int) -> str:
        return "{node} ({address})".format(**self.members[rank])

    def describe(self, rank: int) -> str:
        return f"worker {rank} on {self.node_of(rank)}"

    def _wait_for(self, calls: list[Any], seconds: float = math.inf) -> list[Any]:
        deadline = time.monotonic() + seconds
        while (results := self._poll(calls)) is None:
            waited, busy = self._poll_heartbeats(), _unfinished(calls)
            if busy and time.monotonic() > deadline:
                raise WorkerLost(f"{self.describe(busy[0])} has not finished after {seconds:g} s")
            if busy and min(waited[rank] for rank in busy) > self._silence_seconds:
                nodes = " and ".join(dict.fromkeys(map(self.node_of, range(len(calls)))))
                raise WorkerLost(
                    f"{self.describe(busy[0])} has heard nothing from the others for "
                    f"{self._silence_seconds:g} s, though all are alive: a link between {nodes} is down"
                )
        return results

    def _poll(self, calls: list[Any]) -> list[Any] | None:
        try:
            return list(ray.get(calls, timeout=_POLL_SECONDS))  # fails as soon as any of them does
        except GetTimeoutError:
            return None
        except RayError:
            pass
        raise self._root_cause(calls)

    def _poll_heartbeats(self) -> list[float]:
        """Return how long each worker has waited for the others, or raise if one does not answer."""
        heartbeats = [actor.heartbeat.remote() for actor in self._actors]
        watches: dict[int, Any] = {}
        # Counting polls rather than seconds keeps a driver that was suspended from blaming a worker.
        for polls in range(1, math.ceil(self._silence_seconds / _POLL_SECONDS) + 1):
            stalled = [rank for rank, watch in watches.items() if _is_true(watch)]
            if (waited := self._poll(heartbeats)) is not None:
                return waited
            for rank in _unfinished(heartbeats):
                if rank in stalled:
                    silence = f"has not answered for {polls * _POLL_SECONDS:g} s"
                    raise WorkerLost(f"{self.describe(rank)} {silence}, and is not computing")
                if rank not in watches and polls * _POLL_SECONDS >= _PATIENT_SHARE * self._silence_seconds:
                    watched = self.members[rank]["pid"], _WATCHED_SHARE * self._silence_seconds
                    watches[rank] = probe_on(self.node_ids[rank], probes.is_stalled, *watched)
        if silent := _unfinished(heartbeats):
            raise WorkerLost(f"{self.describe(silent[0])} has not answered for {self._silence_seconds:g} s")
        return self._poll_heartbeats()

    def _root_cause(self, calls: list[Any]) -> Exception:
        """Return the error that caused the rest, because one failure breaks the others' collectives too."""
        ready, _ = ray.wait(calls, num_returns=len(calls), timeout=_POLL_SECONDS)
        causes: list[tuple[int, int, Exception]] = []
        for rank, call in enumerate(calls):
            try:
                if call in ready:
                    ray.get(call)
            except RayError as error:
                precedence, cause = self._explain(error, rank)
                cause.__cause__ = error  # It holds the worker's traceback.
                causes.append((precedence, rank, cause))
        precedence, _, cause = min(causes)
        if precedence > 1 and len(ready) < len(calls) and "pid" in self.members[0]:
            self._poll_heartbeats()  # Ray is slower to notice a lost node than gloo is
        return cause

    def _explain(self, error: RayError, rank: int) -> tuple[int, Exception]:
        """Return a precedence, which is lowest for a likely root cause, and the error to show for a call."""
        cause, worker = error.cause if isinstance(error, RayTaskError) else error, self.describe(rank)
        if isinstance(cause, Unreachable):
            return 0, WorkerLost(f"{worker}: {cause}")
        if isinstance(cause, DistlmError):
            return 0, cause
        if shortage := OutOfMemory.behind(cause, worker):
            return 0, shortage
        if found := _IMPORT_ERROR.search(str(error)):
            cure = "install the same distlm on every node, or use distlm submit"
            fault = f"{self.node_of(rank)} cannot run distlm ({found[0]}); {cure}"
            return 0, ClusterError(fault, [self.node_ids[rank]])
        if cause is error:
            return 1, WorkerLost(f"{worker} died")
        what = f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0]
        what += "".join(f" ({line})" for line in _NCCL_CAUSE.findall(str(cause)))
        return 3 if isinstance(cause, RuntimeError) else 2, WorkerLost(f"{worker} failed with {what}")


def _is_true(call: Any) -> bool:
    try:
        return bool(ray.get(call, timeout=0))
    except (RayError, GetTimeoutError):
        return False


def _unfinished(calls: list[Any]) -> list[int]:
    _, waiting = ray.wait(calls, num_returns=len(calls), timeout=0)
    return sorted(map(calls.index, waiting))
