"""Ray placement groups reserve the workers' resources. A pending one makes an autoscaler add nodes."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from distlm.errors import InsufficientResources, Interrupted
from distlm.parallel.layout import Layout, rank_order

_POLL_SECONDS = 0.2
_GRANT_SECONDS = 2.0  # Ray grants resources that are already free within this time
_HEALTH_SECONDS = 120.0
_STRATEGIES = {"packed": "PACK", "spread": "SPREAD", "together": "STRICT_PACK"}

log = logging.getLogger(__name__)


class Slot(NamedTuple):
    """Says where one worker runs, and holds the options that put its actor there."""

    node_id: str
    options: dict[str, Any]


@dataclass
class Placer:
    wait_seconds: float
    signalled: Callable[[], bool]
    excluded: set[str] = field(default_factory=set)  # the ids of nodes that failed a check

    @contextmanager
    def slots(self, layout: Layout, placement: str, seconds: float | None = None) -> Iterator[list[Slot]]:
        """Reserve a slot for each rank, and keep each row of vocabulary shards on as few nodes as can be."""
        per_bundle = layout.vocab if placement == "packed" and _most_on_a_node(layout) >= layout.vocab else 1
        group = self._request(layout, layout.workers // per_bundle, per_bundle, placement)
        try:
            if per_bundle > 1 and not group.wait(_GRANT_SECONDS):
                ray.util.remove_placement_group(group)
                group, per_bundle = self._request(layout, layout.workers, 1, placement), 1
            self._await(
                lambda: bool(group.wait(_POLL_SECONDS)), layout, layout.workers, seconds or self.wait_seconds
            )
            nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
            needs = {"num_cpus": layout.threads, "num_gpus": int(layout.device == "cuda")}
            slots = []
            for bundle in range(layout.workers // per_bundle):
                strategy = PlacementGroupSchedulingStrategy(group, bundle)
                slots += [Slot(nodes[bundle], needs | {"scheduling_strategy": strategy})] * per_bundle
            yield [slots[each] for each in rank_order([slot.node_id for slot in slots], layout.vocab)]
        finally:
            ray.util.remove_placement_group(group)

    @contextmanager
    def pending_slots(self, layout: Layout, count: int) -> Iterator[Callable[[], list[str]]]:
        """Request `count` separate slots, and yield a function that lists the node of each one granted."""
        groups = [self._request(layout, 1, 1, "packed") for _ in range(count)]

        def granted() -> list[str]:
            tables = map(ray.util.placement_group_table, groups)
            return [table["bundles_to_node_id"][0] for table in tables if table["state"] == "CREATED"]

        try:
            yield granted
        finally:
            for group in groups:
                ray.util.remove_placement_group(group)

    def available_nodes(self, layout: Layout, least: int, most: int) -> list[str]:
        """Wait until `least` workers could start, and return the node of each that could, up to `most`."""
        with self.pending_slots(layout, most) as granted:

            def enough() -> bool:
                time.sleep(_POLL_SECONDS)
                return len(granted()) >= least

            self._await(enough, layout, least, self.wait_seconds)
            nodes = granted()
            while len(nodes) < most:
                time.sleep(_GRANT_SECONDS)
                before, nodes = nodes, granted()
                if len(nodes) <= len(before):
                    return before
            return nodes

    def await_node_health(self, node_ids: Collection[str]) -> None:
        """Wait until each node answers or Ray marks it dead, so that no new worker goes to a dead node."""
        probe = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
        probes = {probe.options(**on_node(node).options).remote(): node for node in node_ids}
        deadline = time.monotonic() + _HEALTH_SECONDS
        while probes and time.monotonic() < deadline and not self.signalled():
            _, silent = ray.wait(list(probes), num_returns=len(probes), timeout=_POLL_SECONDS)
            alive = {node["NodeID"] for node in working_nodes()}
            probes = {each: probes[each] for each in silent if probes[each] in alive}

    def _request(self, layout: Layout, bundles: int, per_bundle: int, placement: str) -> Any:
        bundle = {"CPU": layout.threads * per_bundle, "GPU": int(layout.device == "cuda") * per_bundle}
        elsewhere = (
            [{"ray.io/node-id": f"!in({','.join(self.excluded)})"}] * bundles if self.excluded else None
        )
        return ray.util.placement_group(
            [bundle] * bundles, _STRATEGIES[placement], bundle_label_selector=elsewhere
        )

    def _await(self, granted: Callable[[], bool], layout: Layout, workers: int, seconds: float) -> None:
        started, announced = time.monotonic(), False
        aside = f", but {len(self.excluded)} of its nodes failed a check" if self.excluded else ""
        while not granted():
            waited = time.monotonic() - started
            if self.signalled():
                raise Interrupted("stopped while waiting for the cluster; run the same command again")
            if waited > seconds:
                cure = "add nodes, use a smaller layout, or raise ray.wait_seconds"
                raise InsufficientResources(
                    f"after {seconds:g} s, {_need_and_supply(layout, workers)}{aside}; {cure}"
                )
            if waited > _GRANT_SECONDS and not announced:
                log.info("%s; waiting up to %g s", _need_and_supply(layout, workers), seconds)
                announced = True


def on_node(node_id: str) -> Slot:
    """Return a slot on the given node that reserves no resources."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return Slot(node_id, {"num_cpus": 0, "scheduling_strategy": strategy})


def working_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]


def _most_on_a_node(layout: Layout) -> int:
    sizes = [node["Resources"] for node in working_nodes()]
    device = "GPU" if layout.device == "cuda" else "CPU"
    workers = [min(each["CPU"] // layout.threads, each.get(device, 0)) for each in sizes]
    return int(max(workers, default=0))


def _need_and_supply(layout: Layout, workers: int) -> str:
    kinds = ["CPU", "GPU"] if layout.device == "cuda" else ["CPU"]
    free, nodes = ray.available_resources(), working_nodes()
    need = f"{workers} workers of {layout.threads} CPUs{' and a GPU' if 'GPU' in kinds else ''} each"
    totals = {kind: sum(node["Resources"].get(kind, 0) for node in nodes) for kind in kinds}
    supply = " and ".join(f"{free.get(kind, 0):g} of {totals[kind]:g} {kind}s" for kind in kinds)
    text = f"the run needs {need}, and the cluster has {supply} free"
    if largest := max(nodes, key=lambda node: node["Resources"]["CPU"], default=None):
        text += f" (its largest node, {largest['NodeManagerHostname']}, has {largest['Resources']['CPU']:g})"
    return text
