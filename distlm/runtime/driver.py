"""One call of `train`: check, take the run folder, start the workers, run the loop, and record the end."""

import logging
import math
import time
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from distlm.config.schema import TrainConfig
from distlm.corpus.dataset import Dataset
from distlm.corpus.vocabulary import load_counts
from distlm.errors import Interrupted, UserError
from distlm.model.folder import committed_checkpoints
from distlm.parallel.layout import Layout
from distlm.runtime.costs import Hardware, Job
from distlm.runtime.site import Site
from distlm.runtime.sizing import check_layout, default_layout
from distlm.storage import Folder, redact
from distlm.tracking.lease import Lease
from distlm.tracking.mirror import Mirror
from distlm.tracking.record import Record
from distlm.tracking.run_folder import read_status
from distlm.training.identity import check_run, describe_run, find_initial
from distlm.training.loop import Limits, Loop
from distlm.training.schedule import Schedule
from distlm.training.worker import Worker

log = logging.getLogger(__name__)


def train(config: TrainConfig) -> dict[str, Any]:
    """Start or resume a run, and return its status when it has finished or paused."""
    started, training = time.monotonic(), Training(config)
    if training.finished:
        log.info("%s has already finished; raise train.epochs to train it further", training.run)
    else:
        with Site(config) as site:
            layout = training.layout(site.hardware, site.gpus)
            site.check(layout)
            training.carry_out(site, layout, started)
    return read_status(training.run)


class Training:
    """Making one finds what is wrong with the settings, the data or the run folder, and writes nothing."""

    def __init__(self, config: TrainConfig) -> None:
        if config.data is None or config.run is None:
            raise UserError("give prepared data and a run folder: distlm train DATA --run RUN")
        self.config, self.data, self.run = config, Dataset(Folder(config.data)), Folder(config.run)
        check_layout(config.parallel, self.data.vocab_size)
        self._schedule = Schedule(config, self.data.tokens("train"))
        self.finished = check_run(self.run, config, self.data)
        is_new = not self.finished and not committed_checkpoints(self.run)
        self._initial = find_initial(config, self.data) if is_new else None

    def layout(self, hardware: Hardware, gpus: int) -> Layout:
        return default_layout(Job(self.config, load_counts(self.data.folder)), hardware, gpus)

    def carry_out(self, site: Site, layout: Layout, started: float) -> None:
        """`train.max_time` counts from `started`, by `time.monotonic`."""
        config, run, data = with_layout(self.config, layout), self.run, self.data
        limits = Limits(started + (config.train.max_time or math.inf), site.stop)
        lease = Lease(run, layout=asdict(layout), total_steps=self._schedule.total_steps)
        mirror, state, error = None, "failed", None
        try:
            check_run(run, config, data)  # the last writer may have moved it on
            describe_run(run, config, self.config.parallel, data)
            mirror = Mirror(run, config.tracking, lease.attempt) if config.tracking.enabled else None
            worker = partial(Worker, config=config, data=data.folder)
            with (
                site.crew(layout, config.parallel.placement, worker) as crew,
                closing(Record(lease, mirror)) as record,
            ):
                lease.report(workers=crew.members)
                loop = Loop(config, data, crew, record, limits)
                loop.start(self._initial)
                ending = loop.run()
            if ending == "interrupted":
                raise Interrupted(
                    f"stopped at step {loop.position.step:,}; run the same command again to go on"
                )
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
            finally:
                if mirror:
                    mirror.close()


def with_layout(config: TrainConfig, layout: Layout) -> TrainConfig:
    return replace(
        config,
        parallel=replace(config.parallel, vocab=layout.vocab, data=layout.data, threads=layout.threads),
    )
