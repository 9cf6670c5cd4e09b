"""The training loop hands the workers stretches of steps, and between them validates, saves or stops.

It holds no weights. As it makes every decision, the workers need no messages to agree on them.
"""

import logging
import math
import time
from collections.abc import Callable
from statistics import fmean
from typing import Literal, TypeVar

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.data.vocabulary import log_unigram
from distlm.errors import Diverged
from distlm.model.network import Size
from distlm.progress import TrainingMeter
from distlm.runtime.group import STRETCH_SECONDS, Pacer, WorkerGroup
from distlm.step.schedule import Schedule, next_multiple
from distlm.training.checkpoints import Checkpoints, Position
from distlm.training.metrics import RunLogger, Stepper
from distlm.training.warm_start import WarmStart
from distlm.training.worker import Worker

Ending = Literal["finished", "paused", "interrupted", "outgrown"]
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        config: TrainConfig,
        data: Dataset,
        group: WorkerGroup[Worker],
        logger: RunLogger,
        signalled: Callable[[], bool],
    ) -> None:
        self._config, self._group, self._logger, self._signalled = config, group, logger, signalled
        counts, self._valid_tokens = data.counts(), data.tokens("valid")
        self._shares = {at: share for at, share in enumerate(config.train.weights) if data.held("valid")[at]}
        self._schedule = Schedule(config, data.tokens("train"))
        self._validations = ValidationSchedule(config, counts, data.tokens("train"), self._valid_tokens)
        self._checkpoints = Checkpoints(config, data, group, logger.lease, logger.flush)
        self._stepper = Stepper(group, self._schedule, logger, config.train.log_every)
        self._validator = Pacer(group, lambda worker, batches: worker.validate(batches))
        self._watch = _DivergenceWatch(config, counts)
        self.position = Position(validation_tokens=self._validations.tokens)
        self._loaded_until = 0

    def start(self, warm_start: WarmStart | None) -> None:
        """Restore the last checkpoint, or else apply the warm start."""
        total, settings = self._schedule.total_steps, self._config.train
        if restored := self._checkpoints.restore():
            self.position = restored
            restored.core_seconds = restored.core_seconds or restored.train_seconds * self._group.layout.cores
            log.info("resuming from step %s", f"{restored.step:,}")
            if restored.finished_epochs not in (None, self._schedule.epochs):
                restored.finished_epochs, restored.patient_since = None, restored.step
        elif warm_start:
            warm_start(self._group)
        log.info("training for %s steps on %s", f"{total:,}", self._group.layout)
        if not self._valid_tokens:
            log.warning("the data has no validation split, so there is no early stopping and no best weights")
        elif self._validation_tokens < self._valid_tokens:
            sample = f"{self._validation_tokens:,} of {self._valid_tokens:,}"
            log.info("validating on %s tokens (validation.max_tokens); distlm eval takes them all", sample)
        self._logger.begin(self.position.step, self.position.validated_step, total)
        # A budget has already said how long a new run will take.
        forecasts = bool(restored) or not settings.budget
        last_step = min(total, settings.max_steps or total)
        self._logger.meter = TrainingMeter(total, last_step, self._validations.share, forecasts)
        self._stepper.restart_clock()

    def run(self, deadline: float, outgrown: Callable[[], bool]) -> Ending:
        """Train and save. `deadline` is a monotonic time, and `outgrown` is asked at each checkpoint."""
        try:
            ending = self._train(deadline, outgrown)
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

    def _train(self, deadline: float, outgrown: Callable[[], bool]) -> Ending:
        position, first_step, saved_at = self.position, self.position.step, time.monotonic()
        while True:
            improved = self._validation_is_due() and self._validate()
            if not self._validation_is_due() and self._is_finished():
                position.finished_epochs = self._schedule.epochs
                return "finished"
            if self._signalled():
                return "interrupted"
            has_moved = position.step > first_step
            out_of_time = has_moved and time.monotonic() >= deadline
            if out_of_time or position.step >= (self._config.train.max_steps or math.inf):
                return "paused"
            is_due = improved or self._checkpoint_is_due(saved_at)
            if has_moved and is_due and not self._watch.is_worrying(position):
                if outgrown():
                    return "outgrown"
                self._checkpoints.save(position)
                saved_at = time.monotonic()
            if self._has_next_batch():
                if position.step and self._schedule.epochs > max(position.epochs, 1):
                    # Lengthening a run moves its epochs, so it may repeat text that the n-gram rows hold.
                    self._group.call(lambda worker: worker.begin_epoch())
                position.epochs = self._schedule.epochs
                self._stepper.advance(position, self._next_stop(), self._watch.check_step)
            self._checkpoints.collect(wait=False)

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

    def _next_stop(self) -> int:
        step = self.position.step
        stops = [self._loaded_until, self._validations.next_step(step)]
        if self._config.train.max_steps:
            stops.append(self._config.train.max_steps)
        if self._config.checkpoint.every_steps:
            stops.append(next_multiple(step, self._config.checkpoint.every_steps))
        return min(stops)

    def _checkpoint_is_due(self, saved_at: float) -> bool:
        settings = self._config.checkpoint
        by_steps = settings.every_steps is not None and self.position.step % settings.every_steps == 0
        return by_steps or time.monotonic() - saved_at >= (settings.every_seconds or math.inf)

    def _validation_is_due(self) -> bool:
        step = self.position.step
        return (
            self._valid_tokens > 0 and self.position.validated_step < step and self._validations.is_at(step)
        )

    @property
    def _validation_tokens(self) -> int:
        return self.position.validation_tokens or self._validations.most_tokens

    def _is_finished(self) -> bool:
        position, patience = self.position, self._config.train.patience or math.inf
        if position.validated_step - position.patient_since >= patience * self._schedule.epoch_steps:
            log.info("stopping early: validation has not improved for %g epochs (train.patience)", patience)
            return True
        return position.step >= self._schedule.total_steps

    def _validate(self) -> bool:
        """Validate, and return whether the weights are the best so far. A signal defers it to the resume."""
        position, losses, size = self.position, [], self._validation_tokens
        if self._shares and size < self._valid_tokens:
            size = -(-size // len(self._shares))
        for source in [*self._shares] if self._shares else [None]:
            if (loss := self._validation_loss(size, source)) is None:
                return False
            self._watch.check_validation(position, loss)
            losses.append(loss)
        perplexity = math.exp(fmean(losses, list(self._shares.values()) or None))

        position.validated_step = position.step
        improved = perplexity < (position.best_perplexity or math.inf)
        if improved:
            position.best_perplexity, position.best_step = perplexity, position.step
            position.patient_since = position.step
            self._checkpoints.save_best(position)
        epochs = position.step / self._schedule.epoch_steps
        by_source = {at + 1: math.exp(loss) for at, loss in zip(self._shares, losses, strict=False)}
        self._logger.validated(position.step, epochs, perplexity, improved, by_source)
        self._stepper.restart_clock()
        return improved

    def _validation_loss(self, size: int, source: int | None) -> float | None:
        examples, batches = self._read(lambda worker: worker.prepare_validation(size, source))[0]
        losses = []
        while batches:
            if self._signalled():
                return None
            done, sums = self._validator.run(batches)
            losses += [loss for shard in sums for loss in shard]
            batches = batches[len(done) :]
            self._checkpoints.collect(wait=False)
        return (math.fsum(losses) if math.isfinite(sum(losses)) else math.inf) / examples


class ValidationSchedule:
    """Validation is exact, so under a sparse softmax a token of it costs as much as many tokens of training.

    By default it therefore runs less often, and then on fewer tokens, until it is under a tenth of the run's
    operations. The rule counts operations and not seconds, so that every layout validates alike.
    """

    _SHARE_OF_TRAINING = 0.1
    _TOKENS_BETWEEN, _MOST_AN_EPOCH = 2_000_000, 20
    _OPERATIONS_A_SAVED_WEIGHT = 200_000  # This much training makes a save about 1% of the time.
    _FEWEST_TOKENS, _USEFUL_TOKENS, _MOST_TOKENS = 2_000, 20_000, 250_000

    def __init__(self, config: TrainConfig, counts: np.ndarray, train_tokens: int, valid_tokens: int) -> None:
        schedule = Schedule(config, train_tokens)
        self._epoch_steps, self._last_step = schedule.epoch_steps, schedule.total_steps
        self._skipped = schedule.skipped_steps
        if schedule.epochs < 1:  # A run that is shorter than an epoch is cut into parts in the same way.
            self._epoch_steps, train_tokens = self._last_step, schedule.tokens_through(self._last_step)
        cost = (size := Size(config, counts)).validation_cost
        affordable = int(self._SHARE_OF_TRAINING * train_tokens / cost)

        parts = min(max(train_tokens // self._TOKENS_BETWEEN, 1), self._MOST_AN_EPOCH)
        if saved := config.model.ngram_rows * config.model.hidden:  # A new best saves this large table.
            parts = min(
                parts, max(int(train_tokens * size.operations / (self._OPERATIONS_A_SAVED_WEIGHT * saved)), 1)
            )
        usual = min(max(4 * 10**9 // len(counts), 10_000), self._MOST_TOKENS)
        self.most_tokens = config.validation.max_tokens or usual
        """This bounds `tokens`, whatever the length of the run."""
        self.tokens = min(self.most_tokens, valid_tokens)
        if not config.validation.max_tokens:
            parts = min(parts, max(affordable // max(min(self.tokens, self._USEFUL_TOKENS), 1), 1))
            self.tokens = min(self.tokens, max(affordable // parts, self._FEWEST_TOKENS))
        self._every, self._part_steps = config.validation.every_steps, math.ceil(self._epoch_steps / parts)

        between = min(self._every or self._part_steps, self._epoch_steps)
        parts_in_all = math.ceil(self._epoch_steps / between) * self._last_step / self._epoch_steps
        self.count = math.ceil(parts_in_all) * (valid_tokens > 0)
        """The run validates about so many times."""
        self.share = self.count * self.tokens * cost / schedule.tokens_through(self._last_step)
        """This is the ratio of validation's operations to those of training."""

    def next_step(self, after: int) -> int:
        """Return the next step to validate at: the last of an epoch, or of an equal part of a long one."""
        start = after - (after + self._skipped) % self._epoch_steps
        if self._every:
            due = next_multiple(after, self._every)
        else:
            due = start + next_multiple(after - start, self._part_steps)
        return min(due, start + self._epoch_steps, self._last_step)

    def is_at(self, step: int) -> bool:
        return step > 0 and self.next_step(step - 1) == step


class _DivergenceWatch:
    """A run has diverged once it predicts its training text clearly worse than it did at its start.

    The judgement rests only on the losses, so it falls on the same step under any layout, and after a resume.
    """

    _CLEARLY = math.log(4)  # The perplexity is four times as high.
    _NOISE = 10  # This is about three standard deviations of a token's loss.
    _MOST_LOSS = 700.0  # The perplexity of a higher loss overflows.
    _STEPS, _TOKENS, _SPANS = 10, 4096, 64
    """The loss is averaged over at least so many of each, so that a hard passage is no divergence."""

    def __init__(self, config: TrainConfig, counts: np.ndarray) -> None:
        losses = -log_unigram(counts)  # A new network starts as the unigram.
        self._mean_loss, self._worst_loss = float(np.average(losses, weights=counts)), float(losses.max())
        self._horizon = max(
            self._STEPS * config.train.batch_size, self._TOKENS, self._SPANS * config.train.span
        )
        self._is_warm, self._last_loss = bool(config.train.init_from), 0.0

    def check_step(self, position: Position, loss: float, tokens: int) -> None:
        """Take in the summed loss of the step that `position` has just reached."""
        self._last_loss = loss / tokens
        if not position.start_loss:
            # Given weights may start well below the unigram, but one batch measures that only roughly.
            most = self._last_loss + self._NOISE / math.sqrt(tokens) if self._is_warm else math.inf
            position.start_loss = min(max(self._mean_loss, self._last_loss), most)
        position.excess_loss += (loss - tokens * (position.start_loss + position.excess_loss)) / self._horizon
        if position.excess_loss > self._CLEARLY:
            raise Diverged(
                f"by step {position.step} the loss is far above the {position.start_loss:.2f} at its start"
            )

    def is_worrying(self, position: Position) -> bool:
        """Say whether the run may be diverging, so that its weights must not replace a good checkpoint."""
        return max(position.excess_loss, self._last_loss - position.start_loss) > self._CLEARLY / 2

    def check_validation(self, position: Position, loss: float) -> None:
        """Refuse first weights that are clearly worse than the start was on the rarest word.

        Held-out text may be unlike the training text. Later weights may also overfit, and are then not kept.
        """
        if position.best_perplexity:
            most = self._MOST_LOSS
        else:
            most = max(self._worst_loss, position.start_loss) + self._CLEARLY
        if not loss < most:
            raise Diverged(f"the validation loss at step {position.step} is {loss:.3g}")
