"""The schedule derives each step's learning rate and weight decay from the settings and the data."""

import math
from typing import NamedTuple

from distlm.config.schema import TrainConfig
from distlm.data.batches import steps_per_epoch
from distlm.errors import UserError

_RATES = {"sgd": 1e-3, "muon": 0.02}
_SHORTEST_DECAY_STEPS = 100


class Rate(NamedTuple):
    step: int
    lr: float
    """This rate applies to the gradient of the summed loss divided by `train.batch_size`."""
    shrink: float
    """Weight decay multiplies each weight by this factor."""
    epoch_lr: float | None = None
    """This is the rate of weights that are learned anew in each epoch, if it differs."""
    begins_epoch: bool = False


class Schedule:
    """Steps count from 1."""

    def __init__(self, config: TrainConfig, tokens: int) -> None:
        self._optimizer, self._batch_size, self._tokens = config.optimizer, config.train.batch_size, tokens
        self.epoch_steps = steps_per_epoch(tokens, self._batch_size)
        self.epochs = epochs_of(config, tokens)
        whole, rest = divmod(config.train.tokens or config.train.epochs * tokens, tokens)
        self.skipped_steps = (tokens - rest) // self._batch_size if whole and rest else 0
        """The first epoch lacks so many of its first steps, so that the run ends with the end of an epoch.

        Just after that point a model meets text that it has only lately seen, and grows too confident.
        """
        rest_steps = steps_per_epoch(rest, self._batch_size)
        if whole and rest:
            rest_steps = self.epoch_steps - self.skipped_steps
        self.total_steps = whole * self.epoch_steps + rest_steps
        self._warmup = min(self._optimizer.warmup_steps, self.total_steps // 10)
        is_sgd = self._optimizer.name == "sgd"  # Its rate is per example, but the gradient is a batch's mean.
        default = _RATES.get(self._optimizer.name) or adamw_rate(self._batch_size)
        self.lr = self._optimizer.lr or default
        self._peak = self.lr * self._batch_size if is_sgd else self.lr
        decay = self._optimizer.weight_decay
        # By default a weight that gets no gradient fades over one epoch, however long an epoch is.
        fading = 1 / (self._peak * max(self.epoch_steps, _SHORTEST_DECAY_STEPS))
        self.weight_decay = fading if decay is None else decay
        if self._peak * self.weight_decay >= 1:
            raise UserError(
                f"optimizer.weight_decay={decay} would wipe the weights at this optimizer.lr; lower one"
            )

    def tokens_through(self, step: int) -> int:
        epochs, steps = divmod(step + self.skipped_steps, self.epoch_steps)
        return epochs * self._tokens + (steps - self.skipped_steps) * self._batch_size

    def batch_number(self, step: int) -> int:
        """Return which of the corpus's batches a step takes.

        Each number of skipped steps has its own shuffles, or a lengthened run would replay its last batches.
        """
        return step + self.skipped_steps * (1 + self.epoch_steps)

    def tokens_at(self, step: int) -> int:
        return self.tokens_through(step) - self.tokens_through(step - 1)

    def rate(self, step: int) -> Rate:
        first = max(step - (step - 1 + self.skipped_steps) % self.epoch_steps, 1)
        epoch_end = next_multiple(step - 1 + self.skipped_steps, self.epoch_steps) - self.skipped_steps
        last = min(epoch_end, self.total_steps)
        lr = self._lr(step, 1, self.total_steps)
        shrink = 1 - lr * self.weight_decay * self.tokens_at(step) / self._batch_size
        return Rate(step, lr, shrink, self._lr(step, first, last), step == first)

    def _lr(self, step: int, first: int, last: int) -> float:
        """Return a step's rate on a schedule that runs from the step `first` to the step `last`."""
        if self._optimizer.schedule == "linear":
            fall = min(1, (last + 1 - step) / max(last + 1 - max(self._warmup, first), 1))
        else:
            fall = 1 / (1 + self._optimizer.slowdown * self.tokens_through(step - 1))
        return self._peak * fall * min(1, step / max(self._warmup, 1))


class Rehearsal(Schedule):
    """A rehearsal never ends, and its steps do all their work but change no weight."""

    def __init__(self, config: TrainConfig, tokens: int) -> None:
        super().__init__(config, tokens)
        self.total_steps, self.skipped_steps = 2**62, 0

    def rate(self, step: int) -> Rate:
        return Rate(step, 0.0, 1.0)


def epochs_of(config: TrainConfig, tokens: int) -> float:
    """Return the run's length in passes over so many training tokens, whichever setting gives it."""
    return config.train.tokens / tokens if config.train.tokens else config.train.epochs


def next_multiple(after: int, every: int) -> int:
    return (after // every + 1) * every


def adamw_rate(batch_size: int) -> float:
    """Return the default peak rate. A larger batch has less noise and fewer steps, so its rate is higher."""
    return 3e-3 * math.sqrt(min(batch_size, 4096) / 256)
