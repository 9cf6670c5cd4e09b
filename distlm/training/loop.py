"""The training loop hands the workers stretches of steps, and between them validates, saves or stops.

It holds no weights. As it makes every decision, the workers need no messages to agree on them.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.errors import Diverged
from distlm.progress import TrainingMeter
from distlm.runtime.group import STRETCH_SECONDS, Pacer, WorkerGroup
from distlm.step.schedule import Schedule, next_multiple
from distlm.training.checkpoints import Checkpoints, Position
from distlm.training.divergence import Watch
from distlm.training.logger import RunLogger
from distlm.training.stepper import Stepper
from distlm.training.validation import ValidationSchedule, most_tokens
from distlm.training.warm_start import WarmStart
from distlm.training.worker import Worker

Ending = Literal["finished", "paused", "interrupted", "outgrown"]
Result = TypeVar("Result")


log = logging.getLogger(__name__)


@dataclass
class Limits:
    """These conditions stop the loop before the run has finished."""

    deadline: float
    """This is a time on the clock of `time.monotonic`."""
    signalled: Callable[[], bool]
    outgrown: Callable[[], bool]
    """This says whether the cluster has room for more workers. It is called when a checkpoint is due."""


class Loop:
    def __init__(
        self,
        config: TrainConfig,
        data: Dataset,
        group: WorkerGroup[Worker],
        logger: RunLogger,
        limits: Limits,
    ) -> None:
        self._config, self._group, self._logger, self._limits = config, group, logger, limits
        self._schedule = Schedule(config, data.tokens("train"))
        self._valid_tokens, self._vocab_size = data.tokens("valid"), data.vocab_size
        self._validates = self._valid_tokens > 0
        self._checkpoints = Checkpoints(logger, group, config, data)
        self._stepper = Stepper(group, self._schedule, logger, config.train.log_every)
        self._watch = Watch(config, data.counts())
        self._validations = ValidationSchedule(
            config, data.counts(), data.tokens("train"), self._valid_tokens
        )
        self._validation = Pacer(group, lambda worker, batches: worker.validate(batches))
        self.position = Position(validation_tokens=self._validations.tokens)
        self._saved_at, self._loaded_until = time.monotonic(), 0

    def start(self, warm_start: WarmStart | None) -> None:
        """Restore the last checkpoint, or else apply the warm start."""
        if restored := self._checkpoints.restore():
            self.position = restored
            restored.core_seconds = restored.core_seconds or restored.train_seconds * self._group.layout.cores
            log.info("resuming from step %s", f"{restored.step:,}")
            if restored.finished_epochs not in (None, self._schedule.epochs):
                restored.finished_epochs, restored.patient_since = None, restored.step
        elif warm_start:
            warm_start(self._group)
        log.info("training for %s steps on %s", f"{self._schedule.total_steps:,}", self._group.layout)
        if not self._validates:
            log.warning("the data has no validation split, so there is no early stopping and no best weights")
        elif (size := self._validation_tokens) < self._valid_tokens:
            sample = f"{size:,} of {self._valid_tokens:,}"
            log.info("validating on %s tokens (validation.max_tokens); distlm eval takes them all", sample)
        self._logger.begin(self.position.step, self.position.validated_step, self._schedule.total_steps)
        total, pause = self._schedule.total_steps, self._config.train.max_steps
        # A budget has already said how long a new run will take.
        forecasts = bool(restored) or not self._config.train.budget
        self._logger.show_progress(
            TrainingMeter(total, min(total, pause or total), self._validations.share, forecasts)
        )
        self._stepper.restart_clock()
        self._saved_at = time.monotonic()

    @property
    def _validation_tokens(self) -> int:
        return self.position.validation_tokens or most_tokens(self._config, self._vocab_size)

    def run(self) -> Ending:
        try:
            ending = self._run()
            self._save_now()
        except Diverged as error:
            self._checkpoints.collect(wait=True)
            saved = self._checkpoints.step
            kept = f"the checkpoint of step {saved} is kept" if saved else "nothing was saved"
            cure = f"run it again with a lower rate, such as optimizer.lr={self._schedule.lr / 4:.2g}"
            cure += ", or use a new --run" if saved else ""
            raise Diverged(f"the run has diverged: {error}, and {kept}; {cure}") from error
        finally:
            self._checkpoints.close()
        return ending

    def _save_now(self) -> None:
        if self.position.step:
            self._checkpoints.save(self.position)
        self._checkpoints.collect(wait=True)

    def _read(self, read: Callable[[Worker], Result]) -> list[Result]:
        """Have every worker read data. If one cannot, save the run before raising that worker's error."""
        results = self._group.call(lambda worker: worker.try_reading(read))
        if None in results:
            self._save_now()
            if self.position.step:
                log.info("the data cannot be read; saved step %s", f"{self.position.step:,}")
            self._group.call(lambda worker: worker.raise_read_fault())
        return [result for result in results if result is not None]

    def _has_next_batch(self) -> bool:
        """Wait a moment for the next step's text. The wait is short so that a signal is still obeyed."""
        if (step := self.position.step + 1) > self._loaded_until:
            self._loaded_until = min(self._read(lambda worker: worker.load_batches(step, STRETCH_SECONDS)))
        return step <= self._loaded_until

    def _run(self) -> Ending:
        position, settings, first_step = self.position, self._config.train, self.position.step
        while True:
            improved = self._validation_is_due() and self._validate()
            if not self._validation_is_due() and self._is_finished():
                position.finished_epochs = self._schedule.epochs
                return "finished"
            if self._limits.signalled():
                return "interrupted"
            out_of_time = time.monotonic() >= self._limits.deadline and position.step > first_step
            if out_of_time or position.step >= (settings.max_steps or math.inf):
                return "paused"
            is_due = improved or self._checkpoint_is_due()
            if position.step > first_step and is_due and not self._watch.is_worrying(position):
                if self._limits.outgrown():
                    return "outgrown"
                self._checkpoints.save(position)
                self._saved_at = time.monotonic()
            if self._has_next_batch():
                position.epochs = self._schedule.epochs
                self._stepper.advance(position, self._next_stop(), self._watch)
            self._checkpoints.collect(wait=False)

    def _next_stop(self) -> int:
        step, every = self.position.step, self._config.checkpoint.every_steps
        checkpoint = every and next_multiple(step, every)
        stops = (
            self._validations.next_step(step),
            self._config.train.max_steps,
            checkpoint,
            self._loaded_until,
        )
        return min(stop for stop in stops if stop)

    def _checkpoint_is_due(self) -> bool:
        settings = self._config.checkpoint
        by_steps = settings.every_steps is not None and self.position.step % settings.every_steps == 0
        return by_steps or time.monotonic() - self._saved_at >= (settings.every_seconds or math.inf)

    def _validation_is_due(self) -> bool:
        step = self.position.step
        return self._validates and self.position.validated_step < step and self._validations.is_at(step)

    def _is_finished(self) -> bool:
        position, patience = self.position, self._config.train.patience or math.inf
        if position.validated_step - position.patient_since >= patience * self._schedule.epoch_steps:
            log.info("stopping early: validation has not improved for %g epochs (train.patience)", patience)
            return True
        return position.step >= self._schedule.total_steps

    def _validate(self) -> bool:
        """Validate, and return whether the weights are the best so far. A signal defers it to the resume."""
        position, losses, size = self.position, [], self._validation_tokens
        examples, batches = self._read(lambda worker: worker.prepare_validation(size))[0]
        while batches:
            if self._limits.signalled():
                return False
            done, sums = self._validation.run(batches)
            losses += [loss for shard in sums for loss in shard]
            batches = batches[len(done) :]
            self._checkpoints.collect(wait=False)
        self._watch.check_validation(position, sum(losses) / examples)
        perplexity = math.exp(math.fsum(losses) / examples)

        position.validated_step = position.step
        improved = perplexity < (position.best_perplexity or math.inf)
        if improved:
            position.best_perplexity, position.best_step = perplexity, position.step
            position.patient_since = position.step
            self._checkpoints.save_best(position)
        epochs = position.step / self._schedule.epoch_steps
        self._logger.validated(position.step, epochs, perplexity, improved)
        self._stepper.restart_clock()
        return improved
