"""This restarts a run's workers after a failure, and starts more of them when an elastic run can grow."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial

from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.errors import ClusterError, DistlmError, InsufficientResources, Interrupted, WorkerLost
from distlm.parallel.layout import Layout
from distlm.planning.layouts import LayoutChooser
from distlm.runtime.checks import Requirements
from distlm.runtime.cluster import Cluster
from distlm.runtime.group import WorkerGroup
from distlm.store.folder import MANIFEST, Folder, redact
from distlm.training.lease import Lease, is_debugging, traceback_of
from distlm.training.loop import Ending

Attempt = Callable[[WorkerGroup, Callable[[], bool]], Ending]
"""An attempt trains from the last checkpoint. Its second argument says whether more workers could start."""

_RECOUNTS, _CLAIM_SECONDS = 5, 5.0
_AGAIN = "run the same command again to go on from the last checkpoint"

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, config: TrainConfig, data: Dataset, cluster: Cluster, layout: Layout, lease: Lease
    ) -> None:
        self._cluster, self._layout, self._lease = cluster, layout, lease
        self._chooser = LayoutChooser(config, data.counts())
        self._needs = Requirements(data, lease.run, config.softmax.precision)
        self._parallel, self._max_restarts = config.parallel, config.recovery.max_restarts
        self._has_started = False
        self._failures: list[str] = []  # those since the checkpoint of `_saved_step`
        self._saved_step = 0
        self._data_files = [(folder, set(folder.names())) for folder in data.folders]

    @property
    def _resizes(self) -> bool:
        return self._parallel.is_elastic and not self._cluster.is_local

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
            self._layout = self._chooser.elastic_layout(self._parallel, slots.total(), hardware)
            with suppress(InsufficientResources):
                return stack.enter_context(self._group(_CLAIM_SECONDS))
        self._layout = self._chooser.elastic_layout(self._parallel, counts[0], hardware)
        return stack.enter_context(self._group())

    def _group(self, wait_seconds: float | None = None) -> AbstractContextManager[WorkerGroup]:
        needs = replace(self._needs, worker_bytes=self._chooser.worker_bytes(self._layout))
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
            workers, threads = self._layout.workers, self._layout.threads
            self._parallel = replace(self._parallel, max_workers=workers, threads=threads)
            return
        self._failures.append(cause)
        if isinstance(failure, InsufficientResources) or len(self._failures) > self._max_restarts:
            first, restarts = self._failures[0], len(self._failures) - 1
            latest = f", and after {restarts} restart{'s' * (restarts > 1)}: {cause}" if restarts else ""
            raise DistlmError(f"{first}{latest}; {_AGAIN}") from failure
        log.warning("%s; restarting (%d of %d)", cause, len(self._failures), self._max_restarts)
        if is_debugging():
            log.info("%s", traceback_of(failure))
        self._lease.keep_traceback(failure)
        self._lease.report(restarts=status["restarts"] + 1, last_failure=cause)

    def _may_shrink(self) -> bool:
        """Say whether the run may go on with fewer workers, as it may if the user fixed no layout."""
        parallel = self._parallel
        is_default = parallel.scheme == "mesh" and not (parallel.vocab or parallel.data)
        return is_default and not self._resizes and not self._cluster.is_local and self._layout.workers > 1
