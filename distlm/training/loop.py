"""The training loop. It holds no weights: it hands the workers stretches of steps, and decides between them
when to validate, save and stop. So the workers need no messages to agree on any of those.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NoReturn

from distlm.config.schema import TrainConfig
from distlm.corpus.dataset import Dataset
from distlm.errors import DistlmError
from distlm.model.folder import StoredModel
from distlm.model.tensors import NotFiniteError
from distlm.tracking.record import Record
from distlm.training.checkpoints import Checkpoints, Position
from distlm.training.crew import Crew, Pacer
from distlm.training.schedule import Schedule, next_multiple
from distlm.training.worker import VALIDATION_BATCH, Stretch

Ending = Literal["finished", "paused", "interrupted"]

_LARGEST_LOSS = 700  # the perplexity of a higher one overflows

log = logging.getLogger(__name__)


@dataclass
class Limits:
    """What ends this call early."""

    deadline: float
    """By `time.monotonic`."""
    signalled: Callable[[], bool]


class Loop:
    def __init__(
        self, config: TrainConfig, data: Dataset, crew: Crew, record: Record, limits: Limits
    ) -> None:
        self._config, self._crew, self._record, self._limits = config, crew, record, limits
        self._schedule = Schedule(config, data.tokens("train"))
        self._validates = data.tokens("valid") > 0
        self._checkpoints = Checkpoints(record.lease, crew, config.model, data)
        self._training, self._validation = Pacer(crew, "train"), Pacer(crew, "validate")
        self.position = Position()
        self._clock = self._saved_at = time.monotonic()

    def start(self, initial: StoredModel | None) -> None:
        """Go to the last checkpoint, or else to the initial weights."""
        if restored := self._checkpoints.restore():
            self.position = restored
            log.info("resuming from step %s", f"{restored.step:,}")
            if restored.finished_epochs not in (None, self._config.train.epochs):
                restored.finished_epochs, restored.patient_since = None, restored.step
        elif initial:
            self._crew.call("load", initial, False)
        log.info("training for %s steps on %s", f"{self._schedule.total_steps:,}", self._crew.layout)
        if not self._validates:
            log.warning("the data has no validation split, so there is no early stopping and no best weights")
        self._record.begin(self.position.step, self.position.validated_step, self._schedule.total_steps)
        self._clock = self._saved_at = time.monotonic()

    def run(self) -> Ending:
        try:
            ending = self._run()
            if self.position.step:
                self._checkpoints.save(self.position)
        except NotFiniteError as error:
            self._diverged(str(error), self.position.step)
        return ending

    def _run(self) -> Ending:
        position, settings, first_step = self.position, self._config.train, self.position.step
        while True:
            improved = self._validation_is_due() and self._validate()
            if not self._validation_is_due() and self._is_finished():
                position.finished_epochs = settings.epochs
                return "finished"
            if self._limits.signalled():
                return "interrupted"
            out_of_time = time.monotonic() >= self._limits.deadline and position.step > first_step
            if out_of_time or position.step >= (settings.max_steps or math.inf):
                return "paused"
            if position.step > first_step and (improved or self._checkpoint_is_due()):
                self._checkpoints.save(position)
                self._saved_at = time.monotonic()
            self._train(range(position.step + 1, self._next_stop() + 1))

    def _next_stop(self) -> int:
        step, every = self.position.step, self._config.checkpoint.every_steps
        stops = (
            self._schedule.next_validation(step),
            self._config.train.max_steps,
            every and next_multiple(step, every),
        )
        return min(stop for stop in stops if stop)

    def _checkpoint_is_due(self) -> bool:
        settings = self._config.checkpoint
        by_steps = settings.every_steps is not None and self.position.step % settings.every_steps == 0
        return by_steps or time.monotonic() - self._saved_at >= (settings.every_seconds or math.inf)

    def _validation_is_due(self) -> bool:
        step = self.position.step
        return self._validates and self.position.validated_step < step and self._schedule.validates_at(step)

    def _is_finished(self) -> bool:
        position, patience = self.position, self._config.train.patience or math.inf
        if position.validated_step - position.patient_since >= patience * self._schedule.epoch_steps:
            log.info("stopping early: validation has not improved for %g epochs (train.patience)", patience)
            return True
        return position.step >= self._schedule.total_steps

    def _train(self, steps: range) -> None:
        stretches: list[Stretch]
        steps, stretches = self._training.run(steps)
        now, seconds = time.monotonic(), stretches[0].seconds
        seconds[0] += max(0.0, now - self._clock - sum(seconds))  # calls, logging and saving count too
        self._clock, position = now, self.position
        rows: list[dict[str, float]] = []
        losses = [sum(parts) for parts in zip(*(stretch.losses for stretch in stretches), strict=True)]
        for step, loss, elapsed in zip(steps, losses, seconds, strict=True):
            if not math.isfinite(loss):
                self._record.add(rows)
                self._diverged("the loss is not finite", step)
            position.step = step
            position.train_seconds += elapsed
            position.row_loss += loss
            position.row_tokens += self._schedule.tokens_at(step)
            position.row_seconds += elapsed
            if step % self._config.train.log_every == 0 or step == self._schedule.total_steps:
                rows.append(self._close_row())
        self._record.add(rows)
        tokens = self._schedule.tokens_through(steps[-1]) - self._schedule.tokens_through(steps[0] - 1)
        self._record.trained(steps, sum(losses), tokens, sum(seconds))

    def _close_row(self) -> dict[str, float]:
        position = self.position
        row = {
            "step": position.step,
            "loss": position.row_loss / position.row_tokens,
            "tokens_per_second": position.row_tokens / position.row_seconds,
            "train_seconds": position.train_seconds,
            "tokens": self._schedule.tokens_through(position.step),
        }
        position.row_loss, position.row_tokens, position.row_seconds = 0.0, 0, 0.0
        return row

    def _validate(self) -> bool:
        """Whether the weights are the best so far. A signal leaves the validation for the next call."""
        position, losses = self.position, []
        examples = self._crew.call("validation_size")[0]
        batches = range(-(-examples // VALIDATION_BATCH))
        while batches:
            if self._limits.signalled():
                return False
            done, sums = self._validation.run(batches)
            losses += [loss for shard in sums for loss in shard]
            batches = batches[len(done) :]
        if not sum(losses) / examples < _LARGEST_LOSS:
            self._diverged("the validation perplexity is not finite", position.step)
        perplexity = math.exp(math.fsum(losses) / examples)

        position.validated_step = position.step
        improved = perplexity < (position.best_perplexity or math.inf)
        if improved:
            position.best_perplexity, position.best_step = perplexity, position.step
            position.patient_since = position.step
            self._checkpoints.save_best(position)
        self._record.validated(
            position.step, position.step / self._schedule.epoch_steps, perplexity, improved
        )
        self._clock = time.monotonic()
        return improved

    def _diverged(self, what: str, step: int) -> NoReturn:
        saved = self._checkpoints.step
        kept = f"the checkpoint of step {saved} is kept" if saved else "nothing was saved"
        raise DistlmError(f"{what} at step {step}, and {kept}; start a new run with a lower optimizer.lr")
