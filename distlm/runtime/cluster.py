"""This gives a command one interface to the hardware, whether that is this machine or the user's cluster."""

import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from distlm.config.schema import TrainConfig
from distlm.errors import UserError, WorkerLost
from distlm.machine import local_cores, topology, total_bytes
from distlm.model.devices import gpu_fault
from distlm.parallel.layout import Hardware, Layout
from distlm.parallel.shared_tensors import check_shared_memory
from distlm.runtime import connection
from distlm.runtime.checks import Requirements, require
from distlm.runtime.group import WorkerGroup
from distlm.runtime.local_group import LocalGroup
from distlm.runtime.signals import StopSignal

if TYPE_CHECKING:  # these import Ray, which is slow
    from distlm.runtime.actor_group import ActorGroup, Standby
    from distlm.runtime.placement import Placer, Slot

_LEAST_WORKER_BYTES = 2**27
_MOST_THREADS = 256  # Up to this many, a layout with more threads than there are cores is merely slow.

log = logging.getLogger(__name__)


class Cluster:
    """Entering joins the cluster, if there is one, and starts to catch signals, but starts no worker.

    `cores` and `hardware.gpus` then count what was free on joining.
    """

    def __init__(self, config: TrainConfig) -> None:
        self._address = connection.address_of(config.ray)
        self.is_local, self._wait_seconds = self._address == "local", config.ray.wait_seconds
        self._needs_gpus, self._has_ray = config.device == "cuda", not self.is_local
        self._silence_seconds, self._stack = config.recovery.silence_seconds, ExitStack()
        self._precision, self._thread = config.softmax.precision, threading.current_thread()
        self._is_hogwild = config.parallel.scheme == "hogwild"

    def __enter__(self) -> "Cluster":
        with ExitStack() as stack:
            self.stop = stack.enter_context(StopSignal())
            if self.is_local:
                self.cores, gpus = local_cores(), torch.cuda.device_count() if self._needs_gpus else 0
                self.hardware = Hardware(
                    1, self.cores, node_bytes=float(total_bytes()), topology=topology(), gpus=gpus
                )
                if gpus and not gpu_fault():
                    memory = torch.cuda.get_device_properties(0).total_memory
                    self.hardware = replace(self.hardware, gpu_bytes=memory)
            else:
                stack.enter_context(connection.joined(self._address))
                self.stop.install()
                self._survey(only_free=True)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()

    def await_nodes(self) -> None:
        """Make a cluster without CPUs add a node, for work whose size depends on the hardware."""
        if self.is_local:
            return
        from distlm.runtime.placement import working_nodes

        if not working_nodes():
            self.placer.available_nodes(Layout(device="cuda" if self._needs_gpus else "cpu"), 1, 1)
            self._survey(only_free=False)

    def _survey(self, only_free: bool) -> None:
        from distlm.runtime.placement import free_resources, largest_topology, working_nodes

        nodes = [node["Resources"] for node in working_nodes()]
        counted = [free_resources()] if only_free else nodes
        cores, gpus = (int(sum(node.get(kind, 0) for node in counted)) for kind in ("CPU", "GPU"))
        if gpus := gpus * self._needs_gpus:  # Only the cores beside a GPU can serve it.
            nodes = [node for node in nodes if "GPU" in node]
            cores = min([cores, *(int(node["CPU"] // node["GPU"]) * gpus for node in nodes)])
        memories = (node.get("memory", 0) + node.get("object_store_memory", 0) for node in nodes)
        self.cores, count = max(cores, 1), max(len(nodes), 1)
        each, memory = max(cores // count, 1), min(memories, default=0) or math.inf
        self.hardware = Hardware(count, each, node_bytes=memory, topology=largest_topology(), gpus=gpus)

    def check(self, layout: Layout) -> None:
        """Check a layout against this machine. A cluster is not checked, because it may still grow."""
        if not self.is_local:
            return
        if layout.device == "cuda":
            if fault := gpu_fault(self._precision):
                raise UserError(f"device=cuda is set, but this machine {fault}")
            if layout.workers > self.hardware.gpus:
                need = f"device=cuda needs a GPU for each of {layout.workers} workers"
                raise UserError(f"{need}, and torch finds {self.hardware.gpus}; use a smaller layout")
        if self._is_hogwild and layout.workers > 1:
            check_shared_memory()
        is_crowded = layout.workers > max(1, self.hardware.node_bytes / _LEAST_WORKER_BYTES)
        if is_crowded or layout.cores > max(_MOST_THREADS, 4 * self.cores):
            axes = ("vocab", "data") if is_crowded else ("vocab", "data", "threads")
            key = f"parallel.{max(axes, key=lambda axis: getattr(layout, axis))}"
            raise UserError(f"this machine cannot hold {layout}; lower {key}, or use a cluster")
        if layout.cores > self.cores:
            asked = f"the layout asks for {layout.cores} cores"
            log.warning("%s and this machine has %d, so it will be slow", asked, self.cores)

    def start_ray(self, layouts: Sequence[Layout]) -> None:
        """Start a private Ray that fits any of `layouts`, if needed. Even a lone worker is then an actor."""
        if not self._has_ray:
            cpus = max(self.cores, *(layout.cores for layout in layouts))
            self._stack.enter_context(connection.private_ray(cpus, self.hardware.gpus))
            self.stop.install()
            self._has_ray = True

    @cached_property
    def placer(self) -> "Placer":
        from distlm.runtime.placement import Placer

        return Placer(self._wait_seconds, self.stop)

    @contextmanager
    def actors(
        self, layout: Layout, slots: Sequence["Slot"], standby: "Standby | None" = None
    ) -> Iterator["ActorGroup"]:
        from distlm.runtime.actor_group import ActorGroup

        group, silent = ActorGroup(layout, slots, self._silence_seconds, standby), set[str]()
        try:
            group.start(self.stop)
            yield group
        except WorkerLost:
            silent = group.silent_nodes()
            raise
        finally:
            group.end()
            self.placer.avoid_if_silent(silent)

    @cached_property
    def _standby(self) -> "Standby":
        from distlm.runtime.actor_group import Standby

        self._stack.callback((standby := Standby()).close)
        return standby

    @contextmanager
    def group(
        self,
        layout: Layout,
        placement: str,
        needs: Requirements,
        wait_seconds: float | None = None,
        restarts: bool = False,
    ) -> Iterator[WorkerGroup]:
        """Start a worker group, and check that its nodes meet `needs`. One that `restarts` gets spares."""
        if layout.workers == 1 and not self._has_ray:
            yield LocalGroup(layout)
            return
        self.start_ray([layout])
        # Ray shows a GPU only to the actor that reserves it. A sweep's runs would take each other's spares.
        is_alone = threading.current_thread() is self._thread
        standby = self._standby if restarts and is_alone and layout.device == "cpu" else None
        with (
            self.placer.slots(layout, placement, wait_seconds) as slots,
            self.actors(layout, slots, standby) as group,
        ):
            if not self.is_local or layout.device == "cuda":
                require(group, needs)
            yield group
