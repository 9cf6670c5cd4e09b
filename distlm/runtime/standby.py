"""Standby actors have imported torch and wait to replace a run's workers, which halves a restart's time.

They reserve no CPU. A group's placement group does that, whichever processes its workers run in.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError

from distlm.runtime.placement import on_node
from distlm.runtime.worker_actor import new_actor

_FIRST_DELAY_SECONDS, _LATER_DELAY_SECONDS = 10.0, 2.0  # A short run starts none.
_MOST_ON_A_NODE = 4  # Each takes about 250 MiB.
_ANSWER_SECONDS = 1.0


class _Spare(NamedTuple):
    actor: Any
    loaded: Any


class Standby:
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
