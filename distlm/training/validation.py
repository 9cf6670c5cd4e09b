"""Validation is exact, so under a sparse softmax a token of it costs as much as many tokens of training.

By default it therefore runs less often, and then on fewer tokens, until it is under a tenth of the run's
operations. The rule counts operations and not seconds, so that every layout validates alike.
"""

import math

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.model.size import Size
from distlm.step.schedule import Schedule, next_multiple

_SHARE_OF_TRAINING = 0.1
_TOKENS_BETWEEN, _MOST_AN_EPOCH = 2_000_000, 20
_FEWEST_TOKENS, _USEFUL_TOKENS, _MOST_TOKENS = 2_000, 20_000, 250_000


def most_tokens(config: TrainConfig, vocab_size: int) -> int:
    """Return the most tokens to validate on, whatever the length of the run."""
    return config.validation.max_tokens or min(max(4 * 10**9 // vocab_size, 10_000), _MOST_TOKENS)


class ValidationSchedule:
    def __init__(self, config: TrainConfig, counts: np.ndarray, train_tokens: int, valid_tokens: int) -> None:
        schedule = Schedule(config, train_tokens)
        self._epoch_steps, self._last_step = schedule.epoch_steps, schedule.total_steps
        self._skipped = schedule.skipped_steps
        if schedule.epochs < 1:  # A run that is shorter than an epoch is cut into parts in the same way.
            self._epoch_steps, train_tokens = self._last_step, schedule.tokens_through(self._last_step)
        cost = Size(config, counts).validation_cost
        affordable = int(_SHARE_OF_TRAINING * train_tokens / cost)

        parts = min(max(train_tokens // _TOKENS_BETWEEN, 1), _MOST_AN_EPOCH)
        self.tokens = min(most_tokens(config, len(counts)), valid_tokens)
        if not config.validation.max_tokens:
            parts = min(parts, max(affordable // max(min(self.tokens, _USEFUL_TOKENS), 1), 1))
            self.tokens = min(self.tokens, max(affordable // parts, _FEWEST_TOKENS))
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
