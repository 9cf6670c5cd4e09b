"""This predicts the time to a perplexity, and finds the batch with which some hardware needs least.

A large batch and late rows make each token quicker on many cores, but then a run needs more tokens for the
same perplexity. `docs/performance.md` has the measurements, which are of the default network under Muon.
"""

import math
from typing import NamedTuple

import numpy as np

from distlm.config.schema import TrainConfig, with_values
from distlm.parallel.layout import Hardware
from distlm.planning.costs import Job, Speeds
from distlm.planning.layouts import USABLE_MEMORY, candidates

_LOST_STEPS, _LOST_STEPS_IF_LATE, _MEASURED_TOKENS = 55, 100, 256e6
FEWEST_STEPS = 500
_CLEARLY = 1.03  # A larger batch, or late rows, must be this much sooner.


class Pace(NamedTuple):
    batch_size: int
    late_rows: bool
    token_seconds: float
    seconds: float
    """This is the time to the perplexity that the run's tokens would give in small batches."""
    fits: bool


def extra_tokens(batch_size: int, late_rows: bool, tokens: float) -> float:
    """Return the factor on a run's tokens. A run loses a fixed number of steps (McCandlish et al., 2018).

    Beyond the longest run that was measured, that number is taken to grow as the root of the tokens.
    """
    lost = (_LOST_STEPS_IF_LATE if late_rows else _LOST_STEPS) * math.sqrt(max(tokens / _MEASURED_TOKENS, 1))
    return 1 + lost * batch_size / tokens


def pace(config: TrainConfig, counts: np.ndarray, tokens: float, hardware: Hardware, speeds: Speeds) -> Pace:
    """Return the pace of these very settings on their fastest layout."""
    job, size, late = Job(config, counts), config.train.batch_size, config.train.late_rows
    # The last has the most threads for its shards. Fewer threads are hardly ever quicker.
    layouts = {(layout.vocab, layout.data): layout for layout in candidates(job, hardware)}.values()
    estimates = [job.estimate(layout, hardware, speeds) for layout in layouts]
    # A GPU holds a whole batch's activations. Cores hold few, whatever the batch.
    room = USABLE_MEMORY * hardware.gpu_bytes if config.device == "cuda" else math.inf
    fitting = [each for each in estimates if each.memory_bytes <= room]
    step = min(each.seconds for each in fitting or estimates)
    return Pace(
        size, late, step / size, step / size * tokens * extra_tokens(size, late, tokens), bool(fitting)
    )


def soonest(
    config: TrainConfig, counts: np.ndarray, tokens: float, hardware: Hardware, speeds: Speeds, free: set[str]
) -> Pace:
    """Double the batch while that pays, with and without late rows, as far as those settings are `free`."""
    found = []
    for late in (False, True) if "train.late_rows" in free else (config.train.late_rows,):
        size, paces = config.train.batch_size, list[Pace]()
        while not paces or ("train.batch_size" in free and size * FEWEST_STEPS <= tokens):
            trial = with_values(config, {"train.batch_size": size, "train.late_rows": late})
            if not (latest := pace(trial, counts, tokens, hardware, speeds)).fits and paces:
                break
            paces.append(latest)
            if len(paces) > 1 and paces[-1].seconds > paces[-2].seconds:
                break
            size *= 2
        found += paces
    least = min(trial.seconds for trial in found)
    return next(trial for trial in found if trial.seconds <= _CLEARLY * least)
