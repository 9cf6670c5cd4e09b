"""The schedule derives each step's learning rate and weight decay from the settings and the data."""

import math
from typing import NamedTuple

from distlm.config.schema import TrainConfig
from distlm.corpus.batches import steps_per_epoch
from distlm.errors import UserError

_SGD_RATE = 1e-3
_SHORTEST_DECAY_STEPS = 100


class Rate(NamedTuple):
    step: int
    lr: float
    """This rate applies to the gradient of the summed loss divided by `train.batch_size`."""
    shrink: float
    """Weight decay multiplies each weight by this factor."""


class Schedule:
    """Steps count from 1."""

    def __init__(self, config: TrainConfig, tokens: int) -> None:
        self._optimizer, self._batch_size, self._tokens = config.optimizer, config.train.batch_size, tokens
        self.epoch_steps = steps_per_epoch(tokens, self._batch_size)
        self.total_steps = self.epoch_steps * config.train.epochs
        self._warmup = min(self._optimizer.warmup_steps, self.total_steps // 10)
        if self._optimizer.name == "sgd":  # Its rate is per example, but the gradient is a batch's mean.
            self._peak = (self._optimizer.lr or _SGD_RATE) * self._batch_size
        else:
            self._peak = self._optimizer.lr or adamw_rate(self._batch_size)
        decay = self._optimizer.weight_decay
        # By default a weight that gets no gradient fades over one epoch, however long an epoch is.
        fading = 1 / (self._peak * max(self.epoch_steps, _SHORTEST_DECAY_STEPS))
        self.weight_decay = fading if decay is None else decay
        if self._peak * self.weight_decay >= 1:
            raise UserError(
                f"optimizer.weight_decay={decay} would wipe the weights at this optimizer.lr; lower one"
            )

    def tokens_through(self, step: int) -> int:
        epochs, steps = divmod(step, self.epoch_steps)
        return epochs * self._tokens + steps * self._batch_size

    def tokens_at(self, step: int) -> int:
        return self.tokens_through(step) - self.tokens_through(step - 1)

    def rate(self, step: int) -> Rate:
        if self._optimizer.schedule == "linear":
            fall = min(1, (self.total_steps + 1 - step) / (self.total_steps + 1 - max(self._warmup, 1)))
        else:
            fall = 1 / (1 + self._optimizer.slowdown * self.tokens_through(step - 1))
        lr = self._peak * fall * min(1, step / max(self._warmup, 1))
        return Rate(step, lr, 1 - lr * self.weight_decay * self.tokens_at(step) / self._batch_size)


def next_multiple(after: int, every: int) -> int:
    return (after // every + 1) * every


def adamw_rate(batch_size: int) -> float:
    """Return the default peak rate. A larger batch has less noise and fewer steps, so its rate is higher."""
    return 3e-3 * math.sqrt(min(batch_size, 4096) / 256)
