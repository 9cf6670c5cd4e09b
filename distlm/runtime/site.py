"""The place where a run's workers will be, from its settings."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distlm.config.schema import ParallelConfig, RayConfig
from distlm.parallel.mesh import Seat
from distlm.runtime import cluster
from distlm.runtime.signals import StopSignal
from distlm.runtime.sizing import choose_layout, local_cores
from distlm.training.crew import Crew, SoloCrew

log = logging.getLogger(__name__)


class Site:
    """Joins the cluster, if there is one, and settles the layout. No worker starts until `crew`."""

    def __init__(self, parallel: ParallelConfig, ray: RayConfig, vocab_size: int, stack: ExitStack) -> None:
        address = ray.address or os.environ.get("RAY_ADDRESS") or "local"
        self._local, self._wait_seconds = address == "local", ray.wait_seconds
        cores = local_cores() if self._local else stack.enter_context(cluster.joined(address))
        self.layout = choose_layout(parallel, vocab_size, cores, self._local)
        self._cpus = self.layout.workers * self.layout.threads
        if self._local and self._cpus > cores:
            log.warning(
                "the layout asks for %d cores and this machine has %d, so it will be slow", self._cpus, cores
            )

    @contextmanager
    def crew(self, make: Callable[[Seat], Any], stop: StopSignal) -> Iterator[Crew]:
        if self._local and self.layout.workers == 1:
            yield SoloCrew(self.layout, make)
            return
        with ExitStack() as stack:
            if self._local:
                stack.enter_context(cluster.embedded(self._cpus))
            stop.install()
            from distlm.runtime.actors import ray_crew  # imports Ray, which must come after its guards

            yield stack.enter_context(ray_crew(self.layout, make, self._wait_seconds, stop))
