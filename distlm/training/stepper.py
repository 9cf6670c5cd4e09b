"""The stepper runs stretches of steps on the workers, and turns losses and times into rows of metrics."""

import math
import time

from distlm.errors import Diverged
from distlm.runtime.group import Pacer, WorkerGroup
from distlm.step.schedule import Schedule
from distlm.training.checkpoints import Position
from distlm.training.divergence import Watch
from distlm.training.logger import RunLogger
from distlm.training.worker import Trainer


class Stepper:
    def __init__(
        self, group: WorkerGroup[Trainer], schedule: Schedule, logger: RunLogger, log_every: int
    ) -> None:
        self._pacer = Pacer(group, lambda worker, steps: worker.train(steps))
        self._schedule, self._cores = schedule, group.layout.cores
        self._logger = logger
        self._log_every = log_every
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last stretch out of the training time, which otherwise includes it."""
        self._clock = time.monotonic()

    def advance(self, position: Position, stop: int, watch: Watch | None = None) -> None:
        """Move `position` on by one stretch, to step `stop` at most."""
        steps, stretches = self._pacer.run(range(position.step + 1, stop + 1))
        started, self._clock = self._clock, time.monotonic()
        wall, busy = self._clock - started, stretches[0].seconds
        losses = [sum(parts) for parts in zip(*(stretch.losses for stretch in stretches), strict=True)]
        scale, rows = wall / sum(busy), []
        try:
            for step, loss, seconds in zip(steps, losses, busy, strict=True):
                if not math.isfinite(loss):
                    raise Diverged(f"the loss of step {step} is not finite")
                position.step = step
                position.train_seconds += seconds * scale
                position.core_seconds += seconds * scale * self._cores
                position.row_loss += loss
                position.row_tokens += self._schedule.tokens_at(step)
                position.row_seconds += seconds * scale
                if step % self._log_every == 0 or step == self._schedule.total_steps:
                    rows.append(self._close_row(position))
                if watch:
                    watch.check_step(position, loss, self._schedule.tokens_at(step))
        finally:
            self._logger.add(rows)
        tokens = self._schedule.tokens_through(steps[-1]) - self._schedule.tokens_through(steps[0] - 1)
        self._logger.trained(steps, sum(losses), tokens, wall)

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
