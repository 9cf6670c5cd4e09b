"""Keeps a mesh under a run: a new one after a failure, and a larger one when an elastic run can grow."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, replace

from distlm.errors import DistlmError, Interrupted, NoRoom, Unfit, WorkerLost
from distlm.parallel.layout import Layout
from distlm.runtime.checks import Needs
from distlm.runtime.costs import Hardware, Job
from distlm.runtime.site import Site
from distlm.runtime.sizing import elastic_layout, worker_bytes
from distlm.storage import redact
from distlm.tracking.lease import Lease
from distlm.training.crew import Crew
from distlm.training.loop import Ending

Attempt = Callable[[Crew, Callable[[], bool]], Ending]
"""Trains from the last checkpoint on a mesh, given a way to ask whether that could be larger."""

_RECOUNTS, _CLAIM_SECONDS = 5, 5.0
_AGAIN = "run the same command again to go on from the last checkpoint"

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, site: Site, job: Job, layout: Layout, needs: Needs, lease: Lease) -> None:
        self._site, self._job, self._layout, self._needs, self._lease = site, job, layout, needs, lease
        self._parallel, self._most = job.config.parallel, job.config.recovery.max_restarts
        self._resizes = self._parallel.is_elastic and not site.is_local
        self._has_started = False
        self._failures: list[str] = []
        """Since the checkpoint of `_saved_step`."""
        self._saved_step = 0

    def run(self, attempt: Attempt) -> Ending:
        while True:
            try:
                with self._mesh() as (crew, outgrown):
                    if (ending := attempt(crew, outgrown)) != "outgrown":
                        return ending
                log.info("the cluster has room for more workers")
            except (WorkerLost, Unfit) as failure:
                self._recover(failure)

    @contextmanager
    def _mesh(self) -> Iterator[tuple[Crew, Callable[[], bool]]]:
        counts = self._parallel.worker_counts()
        with ExitStack() as stack:
            crew = self._elastic_crew(stack, counts) if self._resizes else stack.enter_context(self._crew())
            layout = crew.layout
            self._has_started = True
            self._lease.report(layout=asdict(layout), workers=crew.members)
            if not self._resizes or layout.workers == counts[-1]:
                yield crew, lambda: False
                return
            wanted = next(count for count in counts if count > layout.workers) - layout.workers
            with self._site.placer.vacancies(layout, counts[-1] - layout.workers) as granted:
                yield crew, lambda: len(granted()) >= wanted

    def _elastic_crew(self, stack: ExitStack, counts: list[int]) -> Crew:
        """Seats may be taken or lost between being counted and being claimed. Then they are counted again."""
        for _ in range(_RECOUNTS):
            seats = Counter(self._site.placer.room(self._layout, counts[0], counts[-1]))
            hardware = Hardware(len(seats), max(seats.values(), default=1) * self._layout.threads)
            self._layout = elastic_layout(self._job, seats.total(), hardware)
            with suppress(NoRoom):
                return stack.enter_context(self._crew(_CLAIM_SECONDS))
        self._layout = elastic_layout(self._job, counts[0], hardware)
        return stack.enter_context(self._crew())

    def _crew(self, wait_seconds: float | None = None) -> AbstractContextManager[Crew]:
        needs = replace(self._needs, worker_bytes=worker_bytes(self._job, self._layout))
        return self._site.crew(self._layout, self._parallel.seating, needs, wait_seconds)

    def _recover(self, failure: DistlmError) -> None:
        """Return if another mesh is worth trying."""
        if isinstance(failure, Unfit) and not self._has_started:
            raise failure
        cause, status = redact(str(failure)), self._lease.status
        saved_step = status["checkpoint"]["step"] if status["checkpoint"] else 0
        if saved_step > self._saved_step:
            self._failures.clear()
        self._saved_step = saved_step
        self._lease.report(step=saved_step, workers=[])
        if self._site.stop():
            raise Interrupted(f"nothing more could be saved, as {cause}; {_AGAIN}") from failure
        if isinstance(failure, Unfit) and failure.nodes and self._resizes:
            log.warning("%s; going on without that node", cause)
            self._site.placer.shunned.update(failure.nodes)
            return
        if isinstance(failure, NoRoom) and self._may_shrink():
            log.warning("no node has replaced the lost one; going on with those that are left")
            return self._become_elastic()
        self._failures.append(cause)
        if isinstance(failure, NoRoom) or len(self._failures) > self._most:
            first, restarts = self._failures[0], len(self._failures) - 1
            latest = f", and after {restarts} restart{'s' * (restarts > 1)}: {cause}" if restarts else ""
            raise DistlmError(f"{first}{latest}; {_AGAIN}") from failure
        log.warning("%s; restarting (%d of %d)", cause, len(self._failures), self._most)
        self._lease.report(restarts=status["restarts"] + 1, last_failure=cause)

    def _may_shrink(self) -> bool:
        """A layout that the user did not choose is no reason to stop."""
        parallel = self._parallel
        is_default = parallel.scheme == "mesh" and not (parallel.vocab or parallel.data)
        return is_default and not self._resizes and not self._site.is_local and self._layout.workers > 1

    def _become_elastic(self) -> None:
        self._parallel = replace(
            self._parallel, max_workers=self._layout.workers, threads=self._layout.threads
        )
        self._job = copy.copy(self._job)
        self._job.config = replace(self._job.config, parallel=self._parallel)
        self._resizes = True
