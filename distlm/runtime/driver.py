"""One call of `train`: check, take the run folder, start the workers, run the loop, and record the end."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from distlm.config.schema import ParallelConfig, TrainConfig
from distlm.corpus.dataset import Dataset
from distlm.errors import Interrupted, UserError
from distlm.model.folder import committed_checkpoints
from distlm.runtime.signals import StopSignal
from distlm.runtime.site import Site
from distlm.runtime.sizing import check_layout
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
    deadline = time.monotonic() + (config.train.max_time or math.inf)
    if config.data is None or config.run is None:
        raise UserError("give prepared data and a run folder: distlm train DATA --run RUN")
    data, run = Dataset(Folder(config.data)), Folder(config.run)
    check_layout(config.parallel, data.vocab_size)
    schedule = Schedule(config, data.tokens("train"))
    if check_run(run, config, data):
        log.info("%s has already finished; raise train.epochs to train it further", run)
        return read_status(run)
    initial = None if committed_checkpoints(run) else find_initial(config, data)

    with StopSignal() as stop, ExitStack() as stack:
        site = Site(config.parallel, config.ray, data.vocab_size, stack)
        stop.install()
        config = replace(config, parallel=ParallelConfig(**asdict(site.layout)))
        lease = Lease(run, layout=asdict(site.layout), total_steps=schedule.total_steps)
        mirror, state, error = None, "failed", None
        try:
            check_run(run, config, data)  # the last writer may have moved it on
            describe_run(run, config, data)
            mirror = Mirror(run, config.tracking, lease.attempt) if config.tracking.enabled else None
            with site.crew(partial(Worker, config=config, data=data.folder), stop) as crew:
                lease.report(workers=crew.members)
                record = Record(lease, mirror, config.train.max_steps)
                try:
                    loop = Loop(config, data, crew, record, Limits(deadline, stop))
                    loop.start(initial)
                    ending = loop.run()
                finally:
                    record.close()
            if ending == "interrupted":
                raise Interrupted(
                    f"saved at step {loop.position.step:,}; run the same command again to go on"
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
    return read_status(run)
