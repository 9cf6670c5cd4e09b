"""This module checks a run, takes its folder, runs the loop under the supervisor, and records the end."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from distlm.config.schema import TrainConfig
from distlm.config.units import as_time
from distlm.config.unused import warn_of_unused
from distlm.data.dataset import Dataset
from distlm.errors import DistlmError, Interrupted, OutOfMemory, UserError
from distlm.kernels import library
from distlm.model.size import Size
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.layouts import LayoutChooser, check_layout
from distlm.planning.memory import check_memory, shortage_cure
from distlm.planning.recipe import explained
from distlm.runtime.checks import Requirements
from distlm.runtime.cluster import Cluster
from distlm.runtime.group import WorkerGroup
from distlm.step.schedule import Schedule
from distlm.store.folder import Folder, redact
from distlm.store.model_folder import committed_checkpoints
from distlm.store.run_folder import read_status
from distlm.tracking.mirror import Mirror, send_model
from distlm.training.budget import measure, measurement_in, with_measured_length
from distlm.training.failures import keep_traceback
from distlm.training.hogwild import worker_for
from distlm.training.identity import check_run, describe_run, has_trained_on
from distlm.training.lease import Lease
from distlm.training.logger import RunLogger
from distlm.training.loop import Ending, Limits, Loop
from distlm.training.rare import CountFloor
from distlm.training.request import Request
from distlm.training.supervisor import Supervisor
from distlm.training.warm_start import find_warm_start
from distlm.training.worker import Worker

_LARGE_BATCH, _TOO_FEW_STEPS = 1024, 1000

log = logging.getLogger(__name__)


def train_run(request: Request, started: float | None = None) -> dict[str, Any]:
    """Start or resume a run, and return its status when it has finished or paused."""
    started, training = started or time.monotonic(), TrainingRun(request)
    if training.finished:
        log.info("%s has already finished; raise %s to train it further", training.run, training.limit)
    else:
        with Cluster(training.config) as cluster:
            layout = training.layout(cluster.hardware, cluster.gpus)
            if cluster.is_local:
                check_memory(training.config, training.data.counts(), layout, cluster.hardware.node_bytes)
            cluster.check(layout)
            training.execute(cluster, layout, started)
    return read_status(training.run)


class TrainingRun:
    """Represents one run. The constructor checks its settings, data and folder, and writes nothing."""

    def __init__(self, request: Request) -> None:
        self.config = config = request.config
        if not config.data_paths or config.run is None:
            raise UserError("give prepared data and a run folder: distlm train DATA --run RUN")
        self._request, self.data = request, Dataset.at(config.data_paths)
        self.run = Folder.for_output(config.run, "--run")
        if not has_trained_on(self.run, self.data):  # A run goes on with the very text that it began with.
            self.data = self.data.without_copies()
        check_layout(config, self.data.vocab_size)
        if config.model.cross_records or config.model.encoder == "long":
            self.data.require_text("a long context")
        self.finished = self._check()
        self._is_new = not self.finished and not committed_checkpoints(self.run)
        self._warm_start = find_warm_start(config, self.data) if self._is_new else None

    def _check(self) -> bool:
        self._measured = measurement_in(self.run, self.config, self.data)
        self._schedule()  # It refuses a weight decay that is too strong.
        return check_run(self.run, with_measured_length(self.config, self._measured), self.data)

    def _schedule(self) -> Schedule:
        return Schedule(with_measured_length(self.config, self._measured), self.data.tokens("train"))

    @property
    def _awaits_length(self) -> bool:
        return bool(self.config.train.budget) and not self._measured

    @property
    def limit(self) -> str:
        """Name the setting that ends the run."""
        asked, actual = self.config.train, with_measured_length(self.config, self._measured).train
        if asked.tokens != actual.tokens:
            return "train.budget"
        return "train.tokens" if asked.tokens else "train.epochs"

    def layout(self, hardware: Hardware, gpus: int) -> Layout:
        return self._chooser().default_layout(hardware, gpus)

    def _chooser(self) -> LayoutChooser:
        return LayoutChooser(self.config, self.data.counts())

    def _describe(self, config: TrainConfig) -> None:
        schedule, data, request = self._schedule(), self.data, self._request
        derived = {
            "optimizer.lr": schedule.lr,
            "optimizer.weight_decay": schedule.weight_decay,
            "parameters": Size(config, data.counts()).parameters,
            "data.tokens": data.tokens("train"),
        }
        notes = {
            "held_out_fingerprint": data.held_out_fingerprint,
            "recipe": request.recipe,
            "choices": [each._asdict() for each in request.choices],
            "measured": self._measured and self._measured._asdict(),
            "derived": derived,
        }
        describe_run(self.run, with_measured_length(config, self._measured), self.config, data, **notes)

    def _measure(self, workers: WorkerGroup[Worker], started: float, cluster: Cluster) -> None:
        budget = self.config.train.budget or 0
        self._measured = measure(started + budget, self.config, self.data, workers, cluster.stop)
        schedule = self._schedule()
        workers.call(lambda worker: worker.start_over(schedule))
        tokens = schedule.tokens_through(schedule.total_steps)
        limit = f"train.budget={as_time(budget)} has room for"
        limit = (
            limit if tokens >= self._measured.tokens else f"{limit} more, but train.tokens ends the run at"
        )
        log.info("%s %s tokens, which is %.3g epochs", limit, f"{tokens:,}", schedule.epochs)

    def _announce(self, layout: Layout) -> None:
        """Say what was chosen for the user, and warn of settings that will not do what may be expected."""
        config, floor = self.config, self.config.train.count_floor
        if self._is_new and self._request.choices:
            log.info("%s", explained(self._request.choices))
        warn_of_unused(config, self._request.typed)
        size, steps = config.train.batch_size, self._schedule().total_steps
        if size > _LARGE_BATCH and steps < _TOO_FEW_STEPS and self._is_new and not self._awaits_length:
            log.warning(
                f"train.batch_size={size} leaves only {steps:,} step{'s' * (steps > 1)}, too few to "
                "learn well; in a new --run, use a smaller batch"
            )
        if config.parallel.scheme == "hogwild" and layout.workers > 1:
            log.warning("parallel=hogwild is not reproducible: its workers' updates race")
        if floor > 1 and (met := CountFloor(self.data.counts(), floor, config.seed).share_met) < 1:
            log.warning(
                "this text can spare %d%% of what train.count_floor=%g needs; lower it", 100 * met, floor
            )

    def execute(self, cluster: Cluster, layout: Layout, started: float) -> None:
        """Train until the run ends or pauses. Limits in time count from `started`, a monotonic time."""
        config = self.config if self.config.parallel.is_elastic else with_layout(self.config, layout)
        run, data, deadline = self.run, self.data, started + (config.train.max_time or math.inf)
        data.verify()
        lease = Lease(
            run,
            layout=asdict(layout),
            total_steps=None if self._awaits_length else self._schedule().total_steps,
        )
        mirror: Mirror | None = None
        state, error = "failed", None
        self._announce(layout)

        def begin_tracking() -> None:
            nonlocal mirror
            self._describe(config)
            if config.tracking.enabled and not self._awaits_length:  # Its start would distort the timing.
                mirror = Mirror(run, config.tracking, lease.attempt)

        def attempt(group: WorkerGroup, outgrown: Callable[[], bool]) -> Ending:
            if config.device == "cpu" and cluster.is_local:
                library.load()  # The workers then find the compiled kernels on disk.
            workers = group.build(
                partial(worker_for, config=with_measured_length(config, self._measured), data=data)
            )
            if config.device == "cpu" and not all(workers.call(lambda _: library.is_compiled())):
                log.info("the nodes are compiling their kernels, which takes a few seconds the first time")
            if self._awaits_length:
                self._measure(workers, started, cluster)
                begin_tracking()
            with closing(RunLogger(lease, mirror)) as logger:
                limits = Limits(deadline, cluster.stop, outgrown)
                loop = Loop(with_measured_length(config, self._measured), data, workers, logger, limits)
                loop.start(self._warm_start)
                return loop.run()

        try:
            self._check()  # again, because the lease's last holder may have changed the run
            begin_tracking()
            needs = Requirements(data, run, self.config.softmax.precision)
            try:
                ending = Supervisor(cluster, self._chooser(), layout, needs, lease).run(attempt)
            except OutOfMemory as shortage:
                cure = shortage_cure(config, data.counts(), layout, cluster.is_local)
                raise shortage.cured_by(cure) from shortage
            if ending == "interrupted":
                step = lease.status["step"]
                raise Interrupted(f"stopped at step {step:,}; run the same command again to go on")
            state = ending
        except Interrupted:
            state = "paused"
            raise
        except BaseException as failure:
            error = redact(str(failure)) or type(failure).__name__
            if isinstance(failure, Exception):
                keep_traceback(run, failure)
            raise
        finally:
            try:
                lease.release(state, error)
            except (OSError, DistlmError):
                if not error:  # otherwise the first fault is the one to show, and the lease lapses
                    raise
            finally:
                if mirror and mirror.close() and state == "finished" and config.tracking.wants_model:
                    send_model(run, config.tracking)


def with_layout(config: TrainConfig, layout: Layout) -> TrainConfig:
    parallel = replace(config.parallel, vocab=layout.vocab, data=layout.data, threads=layout.threads)
    return replace(config, parallel=parallel)
