"""Asking Ray for room. A request that waits is also what makes an autoscaler add nodes."""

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
_PROMPT_SECONDS = 2.0  # room that is already there is granted within this
_HEALTH_SECONDS = 120.0
_STRATEGIES = {"packed": "PACK", "spread": "SPREAD", "together": "STRICT_PACK"}

log = logging.getLogger(__name__)


class Place(NamedTuple):
    node_id: str
    options: dict[str, Any]
    """For the actor that takes it."""


@dataclass
class Placer:
    wait_seconds: float
    signalled: Callable[[], bool]
    excluded: set[str] = field(default_factory=set)
    """Nodes to keep off."""

    @contextmanager
    def places(self, layout: Layout, placement: str, seconds: float | None = None) -> Iterator[list[Place]]:
        """One for each rank, in one placement group, with each vocabulary group on as few nodes as can be."""
        slots = layout.vocab if placement == "packed" and _most_on_a_node(layout) >= layout.vocab else 1
        group = self._request(layout, layout.workers // slots, slots, placement)
        try:
            if slots > 1 and not group.wait(_PROMPT_SECONDS):
                ray.util.remove_placement_group(group)
                group, slots = self._request(layout, layout.workers, 1, placement), 1
            self._await(
                lambda: bool(group.wait(_POLL_SECONDS)), layout, layout.workers, seconds or self.wait_seconds
            )
            nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
            needs = {"num_cpus": layout.threads, "num_gpus": int(layout.device == "cuda")}
            found = [
                Place(
                    nodes[bundle],
                    needs | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)},
                )
                for bundle in (slot // slots for slot in range(layout.workers))
            ]
            yield [found[each] for each in rank_order([place.node_id for place in found], layout.vocab)]
        finally:
            ray.util.remove_placement_group(group)

    @contextmanager
    def vacancies(self, layout: Layout, count: int) -> Iterator[Callable[[], list[str]]]:
        """Asks for single workers like the layout's. Yields a way to list the nodes of those granted."""
        groups = [self._request(layout, 1, 1, "packed") for _ in range(count)]

        def granted() -> list[str]:
            tables = map(ray.util.placement_group_table, groups)
            return [table["bundles_to_node_id"][0] for table in tables if table["state"] == "CREATED"]

        try:
            yield granted
        finally:
            for group in groups:
                ray.util.remove_placement_group(group)

    def room(self, layout: Layout, least: int, most: int) -> list[str]:
        """The node of each worker that could start now, once there are enough."""
        with self.vacancies(layout, most) as granted:

            def enough() -> bool:
                time.sleep(_POLL_SECONDS)
                return len(granted()) >= least

            self._await(enough, layout, least, self.wait_seconds)
            nodes = granted()
            while len(nodes) < most:
                time.sleep(_PROMPT_SECONDS)
                before, nodes = nodes, granted()
                if len(nodes) <= len(before):
                    return before
            return nodes

    def await_node_health(self, node_ids: Collection[str]) -> None:
        """Until each node has answered, or Ray has given it up and so will place no more work on it."""
        probe = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
        probes = {probe.options(**on_node(node).options).remote(): node for node in node_ids}
        deadline = time.monotonic() + _HEALTH_SECONDS
        while probes and time.monotonic() < deadline and not self.signalled():
            _, silent = ray.wait(list(probes), num_returns=len(probes), timeout=_POLL_SECONDS)
            alive = {node["NodeID"] for node in working_nodes()}
            probes = {each: probes[each] for each in silent if probes[each] in alive}

    def _request(self, layout: Layout, bundles: int, slots: int, placement: str) -> Any:
        bundle = {"CPU": layout.threads * slots, "GPU": int(layout.device == "cuda") * slots}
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
            if waited > _PROMPT_SECONDS and not announced:
                log.info("%s; waiting up to %g s", _need_and_supply(layout, workers), seconds)
                announced = True


def on_node(node_id: str) -> Place:
    """A place that takes no resources."""
    return Place(
        node_id, {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}
    )


def working_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]


def _most_on_a_node(layout: Layout) -> int:
    sizes = [node["Resources"] for node in working_nodes()]
    on_gpus = layout.device == "cuda"
    return int(
        max(
            (min(each["CPU"] // layout.threads, each.get("GPU" if on_gpus else "CPU", 0)) for each in sizes),
            default=0,
        )
    )


def _need_and_supply(layout: Layout, workers: int) -> str:
    kinds = ["CPU", "GPU"] if layout.device == "cuda" else ["CPU"]
    free, nodes = ray.available_resources(), working_nodes()
    need = f"{workers} workers of {layout.threads} CPUs{' and a GPU' if 'GPU' in kinds else ''} each"
    totals = {kind: sum(node["Resources"].get(kind, 0) for node in nodes) for kind in kinds}
    supply = " and ".join(f"{free.get(kind, 0):g} of {totals[kind]:g} {kind}s" for kind in kinds)
    largest = max(nodes, key=lambda node: node["Resources"]["CPU"], default=None)
    note = (
        f" (its largest node, {largest['NodeManagerHostname']}, has {largest['Resources']['CPU']:g})"
        if largest
        else ""
    )
    return f"the run needs {need}, and the cluster has {supply} free{note}"
