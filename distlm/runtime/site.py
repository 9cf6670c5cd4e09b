"""The place where workers run: this machine, or the user's cluster."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from distlm.config.schema import TrainConfig
from distlm.errors import UserError
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Seat
from distlm.runtime import cluster
from distlm.runtime.costs import Hardware
from distlm.runtime.signals import StopSignal
from distlm.runtime.sizing import local_cores
from distlm.training.crew import Crew, SoloCrew

log = logging.getLogger(__name__)


class Site:
    """Entering joins the cluster, if there is one, and starts to catch signals. It starts no worker."""

    def __init__(self, config: TrainConfig) -> None:
        self._address = config.ray.address or os.environ.get("RAY_ADDRESS") or "local"
        self._local, self._wait_seconds = self._address == "local", config.ray.wait_seconds
        self._needs_gpus, self._has_ray = config.device == "cuda", not self._local
        self._stack = ExitStack()

    def __enter__(self) -> "Site":
        with ExitStack() as stack:
            self.stop = stack.enter_context(StopSignal())
            if self._local:
                nodes, cores, self.gpus = (
                    1,
                    local_cores(),
                    torch.cuda.device_count() if self._needs_gpus else 0,
                )
            else:
                nodes, cores, self.gpus = stack.enter_context(cluster.joined(self._address))
                self.stop.install()
            self.hardware = Hardware(max(nodes, 1), max(cores // max(nodes, 1), 1))
            self.cores = max(cores, 1)
            """That were free on arrival, as were the `gpus`."""
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()

    def check(self, layout: Layout) -> None:
        """A cluster may still grow or empty, so only this machine's limits are known in advance."""
        if self._local and layout.device == "cuda" and layout.workers > self.gpus:
            raise UserError(
                f"device=cuda needs a GPU for each of {layout.workers} workers, and torch finds {self.gpus}; "
                "use a smaller layout, a CUDA build of torch, or device=cpu"
            )
        if self._local and layout.cores > self.cores:
            log.warning(
                "the layout asks for %d cores and this machine has %d, so it will be slow",
                layout.cores,
                self.cores,
            )

    def start_ray(self, layouts: Sequence[Layout]) -> None:
        """From now on every worker is an actor, even one on its own. Any of `layouts` will fit."""
        if not self._has_ray:
            cpus = max(self.cores, *(layout.cores for layout in layouts))
            self._stack.enter_context(cluster.embedded(cpus, self.gpus))
            self.stop.install()
            self._has_ray = True

    @contextmanager
    def crew(self, layout: Layout, placement: str, make: Callable[[Seat], Any]) -> Iterator[Crew]:
        if layout.workers == 1 and not self._has_ray:
            yield SoloCrew(layout, make)
            return
        self.start_ray([layout])
        from distlm.runtime.actors import ray_crew  # imports Ray, which must come after its guards

        with ray_crew(layout, placement, make, self._wait_seconds, self.stop) as crew:
            yield crew
