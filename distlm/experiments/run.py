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
from distlm.corpus.dataset import Dataset
from distlm.errors import DistlmError, Interrupted, UserError
from distlm.kernels import library
from distlm.model_folder import committed_checkpoints
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.layouts import LayoutChooser, check_layout
from distlm.runs.lease import Lease
from distlm.runs.logger import RunLogger
from distlm.runs.mirror import Mirror, send_model
from distlm.runs.run_folder import read_status
from distlm.runtime.checks import Requirements
from distlm.runtime.cluster import Cluster
from distlm.runtime.supervisor import Supervisor
from distlm.store.folder import Folder, redact
from distlm.training.group import WorkerGroup
from distlm.training.hogwild import worker_for
from distlm.training.identity import check_run, describe_run
from distlm.training.loop import Ending, Limits, Loop
from distlm.training.rare import CountFloor
from distlm.training.schedule import Schedule
from distlm.training.warm_start import find_warm_start

log = logging.getLogger(__name__)


def train_run(config: TrainConfig) -> dict[str, Any]:
    """Start or resume a run, and return its status when it has finished or paused."""
    started, training = time.monotonic(), TrainingRun(config)
    if training.finished:
        log.info("%s has already finished; raise train.epochs to train it further", training.run)
    else:
        with Cluster(config) as cluster:
            layout = training.layout(cluster.hardware, cluster.gpus)
            cluster.check(layout)
            training.execute(cluster, layout, started)
    return read_status(training.run)


class TrainingRun:
    """Represents one run. The constructor checks its settings, data and folder, and writes nothing."""

    def __init__(self, config: TrainConfig) -> None:
        if not config.data_paths or config.run is None:
            raise UserError("give prepared data and a run folder: distlm train DATA --run RUN")
        self.config, self.data = config, Dataset.at(config.data_paths)
        self.run = Folder.for_output(config.run, "--run")
        check_layout(config, self.data.vocab_size)
        self._schedule = Schedule(config, self.data.tokens("train"))
        self.finished = check_run(self.run, config, self.data)
        is_new = not self.finished and not committed_checkpoints(self.run)
        self._warm_start = find_warm_start(config, self.data) if is_new else None

    def layout(self, hardware: Hardware, gpus: int) -> Layout:
        return self._chooser().default_layout(hardware, gpus)

    def _chooser(self) -> LayoutChooser:
        return LayoutChooser(self.config, self.data.counts())

    def execute(self, cluster: Cluster, layout: Layout, started: float) -> None:
        """Train until the run ends or pauses. `train.max_time` counts from `started`, a monotonic time."""
        config = self.config if self.config.parallel.is_elastic else with_layout(self.config, layout)
        run, data, deadline = self.run, self.data, started + (config.train.max_time or math.inf)
        lease = Lease(run, layout=asdict(layout), total_steps=self._schedule.total_steps)
        mirror, state, error = None, "failed", None
        if config.parallel.scheme == "hogwild" and layout.workers > 1:
            log.warning("parallel=hogwild is not reproducible: its workers' updates race")
        floor = config.train.count_floor
        if floor > 1 and (met := CountFloor(data.counts(), floor, config.seed).share_met) < 1:
            log.warning(
                "this text can spare %d%% of what train.count_floor=%g needs; lower it", 100 * met, floor
            )

        def attempt(group: WorkerGroup, outgrown: Callable[[], bool]) -> Ending:
            if config.device == "cpu" and cluster.is_local:
                library.load()  # The workers then find the compiled kernels on disk.
            workers = group.build(partial(worker_for, config=config, data=data))
            if config.device == "cpu" and not all(workers.call(lambda _: library.is_compiled())):
                log.info("the nodes are compiling their kernels, which takes a few seconds the first time")
            with closing(RunLogger(lease, mirror)) as logger:
                loop = Loop(config, data, workers, logger, Limits(deadline, cluster.stop, outgrown))
                loop.start(self._warm_start)
                return loop.run()

        try:
            check_run(run, config, data)  # again, because the lease's last holder may have changed the run
            describe_run(run, config, self.config.parallel, data)
            mirror = Mirror(run, config.tracking, lease.attempt) if config.tracking.enabled else None
            needs = Requirements(data, run, self.config.softmax.precision)
            ending = Supervisor(cluster, self._chooser(), layout, needs, lease).run(attempt)
            if ending == "interrupted":
                step = lease.status["step"]
                raise Interrupted(f"stopped at step {step:,}; run the same command again to go on")
            state = ending
        except Interrupted:
            state = "paused"
            raise
        except BaseException as failure:
            error = redact(str(failure)) or type(failure).__name__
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
