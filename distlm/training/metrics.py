"""Steps are timed, and their losses go to the metrics file, the status, the terminal and the mirror."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np

from distlm.errors import Diverged
from distlm.progress import SMOOTHED_UPDATES, TrainingMeter
from distlm.runtime.group import Pacer, WorkerGroup
from distlm.step.schedule import Schedule
from distlm.store.run_folder import METRICS, LogFile, as_lines, read_metrics
from distlm.tracking.mirror import Mirror
from distlm.training.checkpoints import Position
from distlm.training.lease import Lease
from distlm.training.worker import StepResults, Trainer

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 30.0
_PAUSE_PER_WRITE = 20  # Slow storage is written to less often.

log = logging.getLogger(__name__)


class RunLogger:
    """A thread appends the rows to the metrics file, so that slow storage does not hold up a step."""

    def __init__(self, lease: Lease, mirror: Mirror | None) -> None:
        self.lease, self._mirror = lease, mirror
        self.meter: TrainingMeter | None = None
        self._file, self._waiting = LogFile(lease.run, METRICS), list[dict[str, Any]]()
        self._writing, self._closed = threading.Lock(), threading.Event()
        self._error: Exception | None = None
        threading.Thread(target=self._flush_periodically, name="metrics", daemon=True).start()

    def begin(self, step: int, validated_step: int, total_steps: int) -> None:
        """Start from a checkpoint's position, and drop later rows, because their steps will be rerun."""
        rows, _ = read_metrics(self.lease.run)
        kept = [row for row in rows if row["step"] <= (step if "loss" in row else validated_step)]
        self.lease.confirm()
        self._file.replace(as_lines(kept))
        validations = (row for row in kept if "valid_perplexity" in row)
        best = min(validations, key=lambda row: row["valid_perplexity"], default=None)
        self.lease.report(step=step, total_steps=total_steps, best=best)
        if self._mirror:
            self._mirror.follow()

    def add(self, row: dict[str, Any]) -> None:
        self._waiting.append(row)

    def trained(self, steps: range, loss: float, tokens: int, seconds: float, **status: Any) -> None:
        if self._error:
            raise self._error
        pace = self.meter.trained(steps, loss, tokens, seconds) if self.meter else {}
        self.lease.report(step=steps[-1], **pace, **status)

    def validated(
        self, step: int, epoch: float, perplexity: float, is_best: bool, by_source: dict[int, float]
    ) -> None:
        parts = {f"valid_perplexity_{number}": each for number, each in by_source.items()}
        self.add(row := {"step": step, "valid_perplexity": perplexity, **parts})
        if is_best:
            self.lease.report(best=row)
        note = " (best so far)" if is_best else ""
        note += "".join(f"; {each:.2f} on data set {number}" for number, each in by_source.items())
        log.info("epoch %.4g, step %s: validation perplexity %.2f%s", epoch, f"{step:,}", perplexity, note)

    def flush(self) -> None:
        """Return once every row so far is stored."""
        with self._writing:
            if self._error:
                raise self._error
            if rows := self._waiting[:]:
                try:
                    self.lease.confirm()
                    self._file.append(as_lines(rows))
                except Exception as error:
                    self._error = error
                    raise
                del self._waiting[: len(rows)]

    def close(self) -> None:
        if self.meter:
            self.meter.close()
        self._closed.set()
        self.flush()
        if self._file.has_tail:
            self.lease.confirm()
            self._file.consolidate()

    def _flush_periodically(self) -> None:
        pause = _SHORTEST_PAUSE_SECONDS
        while not self._closed.wait(pause):
            started = time.monotonic()
            try:
                self.flush()
            except Exception:
                return  # The next stretch of steps or the next `flush` raises the error.
            seconds = time.monotonic() - started
            pause = min(_SHORTEST_PAUSE_SECONDS + _PAUSE_PER_WRITE * seconds, _LONGEST_PAUSE_SECONDS)


class Stepper:
    """The stepper runs stretches of steps on the workers, and turns losses and times into rows of metrics."""

    def __init__(
        self, group: WorkerGroup[Trainer], schedule: Schedule, logger: RunLogger, log_every: int
    ) -> None:
        self._pacer = Pacer(group, lambda worker, steps: worker.train(steps))
        self._schedule, self._cores = schedule, group.layout.cores
        self._logger, self._log_every = logger, log_every
        self._members, self._waits = group.members, deque[list[float]](maxlen=SMOOTHED_UPDATES)
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last stretch out of the training time, which otherwise includes it."""
        self._clock = time.monotonic()

    def advance(
        self, position: Position, stop: int, check: Callable[[Position, float, int], None] | None = None
    ) -> None:
        """Move `position` on by one stretch, to step `stop` at most. `check` sees each step's loss."""
        schedule = self._schedule
        steps, by_worker = self._pacer.run(range(position.step + 1, stop + 1))
        started, self._clock = self._clock, time.monotonic()
        wall, busy = self._clock - started, by_worker[0].seconds
        scale = wall / sum(busy)  # The steps share the time that passed between them.
        losses = [sum(parts) for parts in zip(*(results.losses for results in by_worker), strict=True)]
        for step, loss, seconds in zip(steps, losses, busy, strict=True):
            if not math.isfinite(loss):
                raise Diverged(f"the loss of step {step} is not finite")
            position.step = step
            position.train_seconds += seconds * scale
            position.core_seconds += seconds * scale * self._cores
            position.row_loss += loss
            position.row_tokens += schedule.tokens_at(step)
            position.row_seconds += seconds * scale
            if step % self._log_every == 0 or step == schedule.total_steps:
                self._logger.add(self._close_row(position))
            if check:
                check(position, loss, schedule.tokens_at(step))
        tokens = schedule.tokens_through(steps[-1]) - schedule.tokens_through(steps[0] - 1)
        self._logger.trained(steps, sum(losses), tokens, wall, **self._waiting(by_worker))

    def _waiting(self, by_worker: list[StepResults]) -> dict[str, Any]:
        """The slowest worker is the one that waits least, since the others are waiting for it."""
        if len(by_worker) == 1 or by_worker[0].waited is None:
            return {"waiting_share": None, "slowest_node": None}
        self._waits.append([sum(by_worker[0].seconds), *(each.waited or 0.0 for each in by_worker)])
        seconds, *waits = np.sum(self._waits, axis=0).tolist()
        slowest = self._members[waits.index(min(waits))]
        return {"waiting_share": min(fmean(waits) / seconds, 1.0), "slowest_node": slowest["node"]}

    def _close_row(self, position: Position) -> dict[str, float]:
        row = {
            "step": position.step,
            "loss": position.row_loss / position.row_tokens,
            "tokens_per_second": position.row_tokens / position.row_seconds,
            "train_seconds": position.train_seconds,
            "core_seconds": position.core_seconds,
            "tokens": self._schedule.tokens_through(position.step),
        }
        position.row_loss, position.row_tokens, position.row_seconds = 0.0, 0, 0.0
        return row
