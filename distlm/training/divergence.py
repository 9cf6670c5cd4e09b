"""A run has diverged once it predicts its training text clearly worse than it did at its start.

The judgement rests only on the losses, so it falls on the same step under any layout and after any resume.
"""

import math

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.data.vocabulary import log_unigram
from distlm.errors import Diverged
from distlm.training.checkpoints import Position

_CLEARLY = math.log(4)  # The perplexity is four times as high.
_NOISE = 10  # This is about three standard deviations of a token's loss.
_MOST_LOSS = 700  # The perplexity of a higher loss overflows.
_STEPS, _TOKENS, _SPANS = 10, 4096, 64
"""The loss is averaged over at least so many of each, so that a hard passage is no divergence."""


class Watch:
    def __init__(self, config: TrainConfig, counts: np.ndarray) -> None:
        losses = -log_unigram(counts)  # A new network starts as the unigram.
        self._mean_loss, self._worst_loss = float(np.average(losses, weights=counts)), float(losses.max())
        self._horizon = max(_STEPS * config.train.batch_size, _TOKENS, _SPANS * config.train.span)
        self._is_warm, self._last_loss = bool(config.train.init_from), 0.0

    def check_step(self, position: Position, loss: float, tokens: int) -> None:
        """Take in the summed loss of the step that `position` has just reached."""
        self._last_loss = loss / tokens
        if not position.start_loss:
            # Given weights may start well below the unigram, but one batch measures that only roughly.
            most = self._last_loss + _NOISE / math.sqrt(tokens) if self._is_warm else math.inf
            position.start_loss = min(max(self._mean_loss, self._last_loss), most)
        position.excess_loss += (loss - tokens * (position.start_loss + position.excess_loss)) / self._horizon
        if position.excess_loss > _CLEARLY:
            raise Diverged(
                f"by step {position.step} the loss is far above the {position.start_loss:.2f} at its start"
            )

    def is_worrying(self, position: Position) -> bool:
        """Say whether the run may be diverging, so that its weights must not replace a good checkpoint."""
        return max(position.excess_loss, self._last_loss - position.start_loss) > _CLEARLY / 2

    def check_validation(self, position: Position, loss: float) -> None:
        """Refuse first weights that are clearly worse than the start was on the rarest word.

        Held-out text may be unlike the training text. Later weights may also overfit, and are then not kept.
        """
        most = (
            _MOST_LOSS if position.best_perplexity else max(self._worst_loss, position.start_loss) + _CLEARLY
        )
        if not loss < most:
            raise Diverged(f"the validation loss at step {position.step} is {loss:.3g}")
