"""This restarts a run's workers after a failure, and starts more of them when an elastic run can grow."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Protocol

from distlm.config.schema import ParallelConfig, TrainConfig
from distlm.errors import ClusterError, DistlmError, InsufficientResources, Interrupted, WorkerLost
from distlm.parallel.layout import Hardware, Layout
from distlm.runtime.checks import Requirements
from distlm.runtime.cluster import Cluster
from distlm.runtime.group import WorkerGroup
from distlm.store.folder import MANIFEST, Folder, redact
from distlm.training.failures import is_debugging, keep_traceback, traceback_of
from distlm.training.lease import Lease
from distlm.training.loop import Ending

Attempt = Callable[[WorkerGroup, Callable[[], bool]], Ending]
"""An attempt trains from the last checkpoint. Its second argument says whether more workers could start."""

_RECOUNTS, _CLAIM_SECONDS = 5, 5.0
_AGAIN = "run the same command again to go on from the last checkpoint"

log = logging.getLogger(__name__)


class Sizing(Protocol):
    """Declares what the supervisor needs of `LayoutChooser`, whose package it may not import."""

    config: TrainConfig

    def elastic_layout(self, parallel: ParallelConfig, slots: int, hardware: Hardware) -> Layout: ...

    def worker_bytes(self, layout: Layout) -> float: ...


class Supervisor:
    def __init__(
        self, cluster: Cluster, sizing: Sizing, layout: Layout, needs: Requirements, lease: Lease
    ) -> None:
        self._cluster, self._sizing, self._layout = cluster, sizing, layout
        self._needs, self._lease = needs, lease
        self._parallel, self._max_restarts = sizing.config.parallel, sizing.config.recovery.max_restarts
        self._resizes = self._parallel.is_elastic and not cluster.is_local
        self._has_started = False
        self._failures: list[str] = []  # those since the checkpoint of `_saved_step`
        self._saved_step = 0
        self._data_files = [(each, set(each.names())) for each in (needs.data.folders if needs.data else ())]

    def run(self, attempt: Attempt) -> Ending:
        while True:
            try:
                with self._mesh() as (group, outgrown):
                    if (ending := attempt(group, outgrown)) != "outgrown":
                        return ending
                log.info("the cluster has room for more workers")
            except (WorkerLost, ClusterError) as failure:
                self._recover(failure)
                self._await_data()

    def _await_data(self) -> None:
        """Wait for data that has gone away, which the new workers would take for the user's mistake."""

        def require_files(folder: Folder, names: set[str]) -> None:
            if missing := {name for name in names if name.endswith(".parquet")} - set(folder.names()):
                raise FileNotFoundError(min(missing))

        for folder, names in self._data_files:
            with suppress(FileNotFoundError):  # The workers will say what is missing.
                (folder / MANIFEST).read_listed(partial(require_files, folder, names))

    @contextmanager
    def _mesh(self) -> Iterator[tuple[WorkerGroup, Callable[[], bool]]]:
        counts = self._parallel.worker_counts()
        with ExitStack() as stack:
            group = (
                self._elastic_group(stack, counts) if self._resizes else stack.enter_context(self._group())
            )
            layout = group.layout
            self._has_started = True
            self._lease.report(layout=asdict(layout), workers=group.members)
            if not self._resizes or layout.workers == counts[-1]:
                yield group, lambda: False
                return
            wanted = next(count for count in counts if count > layout.workers) - layout.workers
            with self._cluster.placer.pending_slots(layout, counts[-1] - layout.workers) as granted:
                yield group, lambda: len(granted()) >= wanted

    def _elastic_group(self, stack: ExitStack, counts: list[int]) -> WorkerGroup:
        """Start as many workers as have slots, and count again if some are gone before they are claimed."""
        for _ in range(_RECOUNTS):
            slots = Counter(self._cluster.placer.available_nodes(self._layout, counts[0], counts[-1]))
            cores = max(slots.values(), default=1) * self._layout.threads
            hardware = replace(self._cluster.hardware, nodes=len(slots), cores=cores)
            self._layout = self._sizing.elastic_layout(self._parallel, slots.total(), hardware)
            with suppress(InsufficientResources):
                return stack.enter_context(self._group(_CLAIM_SECONDS))
        self._layout = self._sizing.elastic_layout(self._parallel, counts[0], hardware)
        return stack.enter_context(self._group())

    def _group(self, wait_seconds: float | None = None) -> AbstractContextManager[WorkerGroup]:
        needs = replace(self._needs, worker_bytes=self._sizing.worker_bytes(self._layout))
        return self._cluster.group(
            self._layout, self._parallel.strategy, needs, wait_seconds, self._max_restarts > 0
        )

    def _recover(self, failure: DistlmError) -> None:
        """Record a failure, and raise unless another attempt is worth making."""
        if isinstance(failure, ClusterError) and not self._has_started:
            raise failure
        cause, status = redact(str(failure)), self._lease.status
        saved_step = status["checkpoint"]["step"] if status["checkpoint"] else 0
        if saved_step > self._saved_step:
            self._failures.clear()
        self._saved_step = saved_step
        self._lease.report(step=saved_step, workers=[])
        if self._cluster.stop():
            raise Interrupted(f"nothing more could be saved, as {cause}; {_AGAIN}") from failure
        if isinstance(failure, ClusterError) and failure.nodes and self._resizes:
            log.warning("%s; going on without that node", cause)
            self._cluster.placer.excluded.update(failure.nodes)
            return
        if isinstance(failure, InsufficientResources) and self._may_shrink():
            log.warning("no node has replaced the lost one; going on with those that are left")
            return self._become_elastic()
        self._failures.append(cause)
        if isinstance(failure, InsufficientResources) or len(self._failures) > self._max_restarts:
            first, restarts = self._failures[0], len(self._failures) - 1
            latest = f", and after {restarts} restart{'s' * (restarts > 1)}: {cause}" if restarts else ""
            raise DistlmError(f"{first}{latest}; {_AGAIN}") from failure
        log.warning("%s; restarting (%d of %d)", cause, len(self._failures), self._max_restarts)
        if is_debugging():
            log.info("%s", traceback_of(failure))
        keep_traceback(self._lease.run, failure)
        self._lease.report(restarts=status["restarts"] + 1, last_failure=cause)

    def _may_shrink(self) -> bool:
        """Say whether the run may go on with fewer workers, as it may if the user fixed no layout."""
        parallel = self._parallel
        is_default = parallel.scheme == "mesh" and not (parallel.vocab or parallel.data)
        return is_default and not self._resizes and not self._cluster.is_local and self._layout.workers > 1

    def _become_elastic(self) -> None:
        self._parallel = replace(
            self._parallel, max_workers=self._layout.workers, threads=self._layout.threads
        )
        self._resizes = True
