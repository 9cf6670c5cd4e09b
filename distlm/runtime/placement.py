"""Ray placement groups reserve the workers' resources. A pending one makes an autoscaler add nodes."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from distlm.errors import InsufficientResources, Interrupted
from distlm.machine import Topology, topology
from distlm.parallel.layout import Layout, rank_order
from distlm.runtime.probes import answer, within

_POLL_SECONDS, _FIRST_POLL_SECONDS = 0.2, 0.02
_GRANT_SECONDS = 2.0  # Ray grants resources that are already free within this time
_ANSWER_SECONDS = 5.0
_FEW_CPUS = 2  # So few are one worker's, however they are built.
_STRATEGIES = {"packed": "PACK", "spread": "SPREAD", "together": "STRICT_PACK"}

log = logging.getLogger(__name__)


class Slot(NamedTuple):
    """Says where one worker runs, and holds the options that put its actor there."""

    node_id: str
    options: dict[str, Any]


class _Request:
    """This is a placement group that keeps off some nodes. While pending, it follows changes to that set."""

    def __init__(self, bundles: list[dict[str, int]], strategy: str, avoided: Callable[[], set[str]]) -> None:
        self._bundles, self._strategy, self._find_avoided = bundles, strategy, avoided
        self._submit()

    def _submit(self) -> None:
        self._avoided = self._find_avoided()
        selector = {"ray.io/node-id": f"!in({','.join(self._avoided)})"}
        elsewhere = [selector] * len(self._bundles) if self._avoided else None
        self.group = ray.util.placement_group(self._bundles, self._strategy, bundle_label_selector=elsewhere)

    def nodes(self) -> list[str]:
        """Return each bundle's node, or nothing if it is still pending. Ray's `wait` takes whole seconds."""
        table = ray.util.placement_group_table(self.group)
        if table["state"] == "CREATED":
            return [table["bundles_to_node_id"][bundle] for bundle in range(len(self._bundles))]
        if self._find_avoided() != self._avoided:
            self.close()
            self._submit()
        return []

    def close(self) -> None:
        ray.util.remove_placement_group(self.group)


@dataclass
class Placer:
    wait_seconds: float
    signalled: Callable[[], bool]
    excluded: set[str] = field(default_factory=set)  # the ids of nodes that failed a check
    _silent: dict[str, Any] = field(default_factory=dict)  # each one's probe, which has not been answered

    @contextmanager
    def slots(self, layout: Layout, placement: str, seconds: float | None = None) -> Iterator[list[Slot]]:
        """Reserve a slot for each rank, and keep each row of vocabulary shards on as few nodes as can be."""
        per_bundle = layout.vocab if placement == "packed" and _most_on_a_node(layout) >= layout.vocab else 1
        request = self._request(layout, layout.workers // per_bundle, per_bundle, placement)
        try:
            if per_bundle > 1 and not within(_GRANT_SECONDS, request.nodes):
                request.close()
                request, per_bundle = self._request(layout, layout.workers, 1, placement), 1
            nodes = self._await(request.nodes, layout, layout.workers, seconds or self.wait_seconds)
            needs = {"num_cpus": layout.threads, "num_gpus": int(layout.device == "cuda")}
            slots = []
            for bundle in range(layout.workers // per_bundle):
                strategy = PlacementGroupSchedulingStrategy(request.group, bundle)
                slots += [Slot(nodes[bundle], needs | {"scheduling_strategy": strategy})] * per_bundle
            yield [slots[each] for each in rank_order([slot.node_id for slot in slots], layout.vocab)]
        finally:
            request.close()

    @contextmanager
    def pending_slots(self, layout: Layout, count: int) -> Iterator[Callable[[], list[str]]]:
        """Request `count` separate slots, and yield a function that lists the node of each one granted."""
        requests = [self._request(layout, 1, 1, "packed") for _ in range(count)]
        try:
            yield lambda: [node for request in requests for node in request.nodes()]
        finally:
            for request in requests:
                request.close()

    def available_nodes(self, layout: Layout, least: int, most: int) -> list[str]:
        """Wait until `least` workers could start, and return the node of each that could, up to `most`."""
        with self.pending_slots(layout, most) as granted:
            nodes = self._await(
                lambda: found if len(found := granted()) >= least else [], layout, least, self.wait_seconds
            )
            while len(nodes) < most:
                within(_GRANT_SECONDS, lambda: len(granted()) == most)
                before, nodes = nodes, granted()
                if len(nodes) <= len(before):
                    return before
            return nodes

    def avoid_if_silent(self, node_ids: Collection[str]) -> None:
        """Keep new workers off any of these nodes until it answers. Ray takes a minute to give a node up."""
        self._silent |= {node: probe_on(node, answer) for node in node_ids}
        within(_ANSWER_SECONDS, lambda: self.signalled() or self._avoided().isdisjoint(node_ids))

    def _avoided(self) -> set[str]:
        """A probe also ends when Ray gives its node up."""
        for node, probe in list(self._silent.items()):
            if ray.wait([probe], timeout=0)[0]:
                self._silent.pop(node, None)
        return {*self.excluded, *self._silent}

    def _request(self, layout: Layout, bundles: int, per_bundle: int, placement: str) -> _Request:
        bundle = {"CPU": layout.threads * per_bundle, "GPU": int(layout.device == "cuda") * per_bundle}
        return _Request([bundle] * bundles, _STRATEGIES[placement], self._avoided)

    def _await(
        self, granted: Callable[[], list[str]], layout: Layout, workers: int, seconds: float
    ) -> list[str]:
        started, announced = time.monotonic(), False
        aside = f", but {len(self.excluded)} of its nodes failed a check" if self.excluded else ""
        while not (
            nodes := within(_POLL_SECONDS, granted, _POLL_SECONDS if announced else _FIRST_POLL_SECONDS)
        ):
            waited, absent = time.monotonic() - started, self._silent.keys()
            if self.signalled():
                raise Interrupted("stopped while waiting for the cluster; run the same command again")
            if waited > seconds:
                cure = "add nodes, use a smaller layout, or raise ray.wait_seconds"
                raise InsufficientResources(
                    f"after {seconds:g} s, {_need_and_supply(layout, workers, absent)}{aside}; {cure}"
                )
            if waited > _GRANT_SECONDS and not announced:
                log.info("%s; waiting up to %g s", _need_and_supply(layout, workers, absent), seconds)
                announced = True
        return nodes


def on_node(node_id: str) -> Slot:
    """Return a slot on the given node that reserves no resources."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return Slot(node_id, {"num_cpus": 0, "scheduling_strategy": strategy})


def probe_on(node_id: str, probe: Callable[..., Any], *arguments: Any) -> Any:
    return ray.remote(max_retries=0)(probe).options(**on_node(node_id).options).remote(*arguments)


def working_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]


def largest_topology() -> Topology | None:
    """Ask the largest node for its topology. If it cannot tell, the checks before a run will say why."""
    nodes = [node for node in working_nodes() if node["Resources"]["CPU"] > _FEW_CPUS]
    if largest := max(nodes, key=lambda node: node["Resources"]["CPU"], default=None):
        with suppress(RayError):
            return ray.get(probe_on(largest["NodeID"], topology), timeout=_ANSWER_SECONDS)
    return None


def free_resources() -> dict[str, float]:
    return dict(ray.available_resources())


def _most_on_a_node(layout: Layout) -> int:
    sizes = [node["Resources"] for node in working_nodes()]
    device = "GPU" if layout.device == "cuda" else "CPU"
    workers = [min(each["CPU"] // layout.threads, each.get(device, 0)) for each in sizes]
    return int(max(workers, default=0))


def _need_and_supply(layout: Layout, workers: int, absent: Collection[str]) -> str:
    kinds = ["CPU", "GPU"] if layout.device == "cuda" else ["CPU"]
    free = free_resources()
    nodes = [node for node in working_nodes() if node["NodeID"] not in absent]
    need = f"{workers} workers of {layout.threads} CPUs{' and a GPU' if 'GPU' in kinds else ''} each"
    totals = {kind: sum(node["Resources"].get(kind, 0) for node in nodes) for kind in kinds}
    supply = " and ".join(
        f"{min(free.get(kind, 0), totals[kind]):g} of {totals[kind]:g} {kind}s" for kind in kinds
    )
    text = f"the run needs {need}, and the cluster has {supply} free"
    if largest := max(nodes, key=lambda node: node["Resources"]["CPU"], default=None):
        text += f" (its largest node, {largest['NodeManagerHostname']}, has {largest['Resources']['CPU']:g})"
    return text
