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
from distlm.config.unused import warn_of_unused
from distlm.data.dataset import Dataset
from distlm.errors import Interrupted, OutOfMemory, UserError
from distlm.kernels import library
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.costs import Speeds, roughly
from distlm.planning.layouts import LayoutChooser, check_layout, check_memory, shortage_cure
from distlm.planning.recipe import MOST_REPEATS_WITH_ROWS, explained
from distlm.planning.scoring_speed import scoring_note, scoring_rates
from distlm.runtime.cluster import Cluster
from distlm.runtime.group import WorkerGroup
from distlm.step.schedule import Schedule
from distlm.store.folder import Folder
from distlm.store.model_folder import committed_checkpoints
from distlm.store.run_folder import read_status
from distlm.tracking.mirror import Mirror, send_model
from distlm.training.budget import Measured, measure, measurement_in, with_measured_length
from distlm.training.hogwild import worker_for
from distlm.training.identity import check_run, describe_run, has_trained_on
from distlm.training.lease import Lease
from distlm.training.loop import Ending, Loop
from distlm.training.metrics import RunLogger
from distlm.training.noising import CountFloor
from distlm.training.request import Request
from distlm.training.supervisor import Supervisor
from distlm.training.warm_start import find_warm_start
from distlm.training.worker import Worker

_LARGE_BATCH, _TOO_FEW_STEPS, _TOO_FEW_FOR_MUON = 1024, 1000, 200

log = logging.getLogger(__name__)


def train_run(request: Request, started: float | None = None) -> dict[str, Any]:
    """Start or resume a run, and return its status when it has finished or paused."""
    started, training = started or time.monotonic(), TrainingRun(request)
    if training.finished:
        log.info("%s has already finished; raise %s to train it further", training.run, training.limit)
    else:
        with Cluster(training.config) as cluster:
            layout = training.layout(cluster.hardware)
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
        self.data = self.data.weighted(config.train.weights)
        check_layout(config, self.data.vocab_size)
        if config.model.cross_records or config.model.sees_far:
            self.data.require_text("a long context")
        if config.train.join_records:
            self.data.require_text("train.join_records")
        self._measured: Measured | None = None
        self.finished = self._check()
        self._is_new = not self.finished and not committed_checkpoints(self.run)
        self._warm_start = find_warm_start(config, self.data) if self._is_new else None
        self._mirror: Mirror | None = None

    def layout(self, hardware: Hardware) -> Layout:
        return LayoutChooser(self.config, self.data.counts()).default_layout(hardware)

    def execute(self, cluster: Cluster, layout: Layout, started: float) -> None:
        """Train until the run ends or pauses. Limits in time count from `started`, a monotonic time."""
        self.data.verify()
        total_steps = None if self._awaits_length else self._schedule.total_steps
        lease = Lease(self.run, layout=asdict(layout), total_steps=total_steps)
        self._announce(layout)
        ending = None
        try:
            ending = self._train(cluster, layout, lease, started)
        except BaseException as failure:
            lease.release_after(failure)
            raise
        else:
            lease.release(ending)
        finally:
            is_mirrored = self._mirror and self._mirror.close()
            if is_mirrored and ending == "finished" and self.config.tracking.wants_model:
                send_model(self.run, self.config.tracking)

    def _train(self, cluster: Cluster, layout: Layout, lease: Lease, started: float) -> Ending:
        placed = self.config if self.config.parallel.is_elastic else with_layout(self.config, layout)
        deadline = started + (placed.train.max_time or math.inf)

        def attempt(group: WorkerGroup, outgrown: Callable[[], bool]) -> Ending:
            workers = _start_workers(group, self._with_length(placed), self.data, cluster.is_local)
            if self._is_new and not (self.data.has_trees or lease.status["restarts"]):
                rates = scoring_rates(placed, self.data.counts(), Speeds())
                log.info("%s", scoring_note(rates, placed.model.fast))
            if self._awaits_length:
                self._measured = measure(started, self.config, self.data, workers, cluster.stop)
                self._describe(placed, lease)
            with closing(RunLogger(lease, self._mirror)) as logger:
                loop = Loop(self._with_length(placed), self.data, workers, logger, cluster.stop)
                loop.start(self._warm_start)
                return loop.run(deadline, outgrown)

        self._check()  # again, because the lease's last holder may have changed the run
        self._describe(placed, lease)
        try:
            ending = Supervisor(self.config, self.data, cluster, layout, lease).run(attempt)
        except OutOfMemory as shortage:
            cure = shortage_cure(placed, self.data.counts(), layout, cluster.is_local)
            raise shortage.cured_by(cure) from shortage
        if ending == "interrupted":
            raise Interrupted(
                f"stopped at step {lease.status['step']:,}; run the same command again to go on"
            )
        return ending

    def _check(self) -> bool:
        """Refuse a folder that holds another run, and return whether this one has finished."""
        self._measured = measurement_in(self.run, self.config, self.data)
        config = self._with_length(self.config)
        Schedule(config, self.data.tokens("train"))  # It refuses a weight decay that is too strong.
        return check_run(self.run, config, self.data)

    def _with_length(self, config: TrainConfig) -> TrainConfig:
        return with_measured_length(config, self._measured)

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self._with_length(self.config), self.data.tokens("train"))

    @property
    def _awaits_length(self) -> bool:
        return bool(self.config.train.budget) and not self._measured

    @property
    def limit(self) -> str:
        """Name the setting that ends the run."""
        asked, actual = self.config.train, self._with_length(self.config).train
        if asked.tokens != actual.tokens:
            return "train.budget"
        return "train.tokens" if asked.tokens else "train.epochs"

    def _describe(self, placed: TrainConfig, lease: Lease) -> None:
        """Write what the run is into its folder, and start the mirror once the run's length is known."""
        describe_run(
            self.run,
            self._with_length(placed),
            self.config,
            self.data,
            recipe=self._request.recipe,
            choices=[choice._asdict() for choice in self._request.choices],
            measured=self._measured and self._measured._asdict(),
        )
        if placed.tracking.enabled and not self._awaits_length:  # Its start would distort the timing.
            self._mirror = Mirror(self.run, placed.tracking, lease.attempt)

    def _announce(self, layout: Layout) -> None:
        """Say what was chosen for the user, and warn of settings that will not do what may be expected."""
        config, floor = self.config, self.config.train.count_floor
        if self._is_new and self._request.choices:
            log.info("%s", explained(self._request.choices))
        warn_of_unused(config, self._request.typed)
        if config.train.weights:
            self._announce_shares()
        size, steps = config.train.batch_size, self._schedule.total_steps
        fewest = _TOO_FEW_FOR_MUON if config.optimizer.name == "muon" else _TOO_FEW_STEPS
        if size > _LARGE_BATCH and steps < fewest and self._is_new and not self._awaits_length:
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

    def _announce_shares(self) -> None:
        weights, repeats = self.config.train.weights, self.data.repeats
        passes = repeats * (1 if self._awaits_length else self._schedule.epochs)
        within = "each epoch" if self._awaits_length else "the run"
        for folder, weight, times in zip(self.data.folders, weights, passes, strict=True):
            share = f"{folder} gives {100 * weight / sum(weights):.3g}% of the examples"
            log.info("%s, and is read %s times in %s", share, f"{roughly(times):,g}", within)
        if self.config.model.ngram_rows and repeats.max() > MOST_REPEATS_WITH_ROWS:
            log.warning("n-gram rows learn repeated text by heart; in a new --run, set model.ngram_rows=0")


def _start_workers(
    group: WorkerGroup, config: TrainConfig, data: Dataset, is_local: bool
) -> WorkerGroup[Worker]:
    if config.device == "cpu" and is_local:
        library.load()  # The workers then find the compiled kernels on disk.
    workers = group.build(partial(worker_for, config=config, data=data))
    if config.device == "cpu" and not all(workers.call(lambda _: library.is_compiled())):
        log.info("the nodes are compiling their kernels, which takes a few seconds the first time")
    return workers


def with_layout(config: TrainConfig, layout: Layout) -> TrainConfig:
    parallel = replace(config.parallel, vocab=layout.vocab, data=layout.data, threads=layout.threads)
    return replace(config, parallel=parallel)
