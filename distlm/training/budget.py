"""A time budget becomes a length in tokens, by timing a rehearsal of the run on its own workers."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

from distlm.config.schema import TrainConfig, with_values
from distlm.config.values import as_time
from distlm.data.dataset import Dataset
from distlm.errors import Interrupted
from distlm.runtime.group import Pacer, WorkerGroup
from distlm.step.schedule import Rehearsal, Schedule
from distlm.store import run_folder
from distlm.store.folder import MANIFEST, Folder
from distlm.training.identity import fixed_settings, has_saved, stored_config
from distlm.training.loop import ValidationSchedule
from distlm.training.worker import Worker

_REHEARSED_SHARE, _SHORTEST_REHEARSAL, _LONGEST_REHEARSAL = 0.04, 0.5, 30.0
_WARM_UP_SHARE = 0.25
_VALIDATED_TOKENS_A_CORE = 1024
_SAVED_BYTES_A_SECOND = 4e8  # Copying and checksumming take this much of the workers' time.
_CLOSING_SECONDS, _MLFLOW_SECONDS = 0.5, 2.0  # The latter is what its process takes from the workers' cores.

log = logging.getLogger(__name__)


class Measured(NamedTuple):
    """A budget of so many seconds was found to hold so many tokens."""

    seconds: float
    tokens: int
    tokens_per_second: float
    """Each further second holds this many more, with their validation."""


def measurement_in(run: Folder, config: TrainConfig, data: Dataset) -> Measured | None:
    """Return what the run has measured, unless it saved nothing and has since been given other settings."""
    manifest = run.manifest(run_folder.KIND) if run.exists(MANIFEST) else {}
    if not manifest.get("measured"):
        return None
    measured = Measured(**manifest["measured"])
    now = fixed_settings(config), data.fingerprint, config.train.budget
    before = fixed_settings(stored_config(run)), manifest["data_fingerprint"], measured.seconds
    return measured if now == before or has_saved(run) else None


def with_measured_length(config: TrainConfig, measured: Measured | None) -> TrainConfig:
    """Turn `train.budget` into `train.tokens`, unless the latter is shorter. The budget may have risen."""
    if not (config.train.budget and measured):
        return config
    added = round((config.train.budget - measured.seconds) * measured.tokens_per_second)
    tokens = max(measured.tokens + added, 1)
    return with_values(config, {"train.tokens": min(tokens, config.train.tokens or tokens)})


def measure(
    started: float, config: TrainConfig, data: Dataset, group: WorkerGroup[Worker], stop: Callable[[], bool]
) -> Measured:
    """Find the length at which the run would use up its budget, and make the workers ready to train for it.

    The budget counts from `started`, a monotonic time. No weight changes.
    """
    budget = config.train.budget or 0
    epoch, counts = data.tokens("train"), data.counts()
    rehearsal = Rehearsal(config, epoch)
    group.call(lambda worker: worker.start_over(rehearsal))
    seconds = min(max(_REHEARSED_SHARE * budget, _SHORTEST_REHEARSAL), _LONGEST_REHEARSAL)
    step_seconds = _step_seconds(group, seconds, stop)
    validated_seconds = _validated_token_seconds(group) if data.tokens("valid") else 0
    save_seconds = max(group.call(lambda worker: worker.saved_bytes())) / _SAVED_BYTES_A_SECOND

    def run_seconds(steps: int) -> float:
        planned = with_values(config, {"train.tokens": rehearsal.tokens_through(steps)})
        validations = ValidationSchedule(planned, counts, epoch, data.tokens("valid"))
        validation_seconds = validations.tokens * validated_seconds + save_seconds
        return steps * step_seconds + validations.count * validation_seconds + save_seconds

    left = started + budget - time.monotonic() - _CLOSING_SECONDS - _MLFLOW_SECONDS * config.tracking.enabled
    steps = bisect_right(range(1, int(left / step_seconds) + 1), left, key=run_seconds)
    setting = f"train.budget={as_time(budget)}"
    if not steps:
        log.warning("starting has used up %s, so the run takes only one step; raise it", setting)
    many = max(steps, rehearsal.epoch_steps)
    rate = rehearsal.tokens_through(many) / run_seconds(many)
    measured = Measured(budget, rehearsal.tokens_through(max(steps, 1)), rate)

    schedule = Schedule(with_measured_length(config, measured), epoch)
    group.call(lambda worker: worker.start_over(schedule))
    tokens = schedule.tokens_through(schedule.total_steps)
    more = "" if tokens >= measured.tokens else " more, but train.tokens ends the run at"
    log.info(
        "%s has room for%s %s tokens, which is %.3g epochs", setting, more, f"{tokens:,}", schedule.epochs
    )
    return measured


def _step_seconds(group: WorkerGroup[Worker], seconds: float, stop: Callable[[], bool]) -> float:
    """Time stretches of steps. The first ones touch their memory for the first time, and are left out."""
    pacer, done = Pacer[Worker, Any](group, lambda worker, steps: worker.train(steps), seconds / 8), 0

    def stretch() -> float:
        nonlocal done
        if stop():
            raise Interrupted("stopped before the first step; run the same command again")
        started = time.monotonic()
        steps, _ = pacer.run(range(done + 1, 2**62))
        done = steps[-1]
        return (time.monotonic() - started) / len(steps)

    def stretches_for(seconds: float) -> list[float]:
        end, found = time.monotonic() + seconds, [stretch()]
        while time.monotonic() < end:
            found.append(stretch())
        return found

    stretch()  # This one records the tape, and reads the first window of the corpus.
    stretches_for(_WARM_UP_SHARE * seconds)
    return median(stretches_for((1 - _WARM_UP_SHARE) * seconds))


def _validated_token_seconds(group: WorkerGroup[Worker]) -> float:
    size = _VALIDATED_TOKENS_A_CORE * group.layout.cores
    examples, batches = group.call(lambda worker: worker.prepare_validation(size))[0]
    group.call(lambda worker: worker.validate(batches[:1]))
    started = time.monotonic()
    group.call(lambda worker: worker.validate(batches))
    return (time.monotonic() - started) / examples
