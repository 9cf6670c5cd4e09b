"""A worker's examples are cut into tasks, and a task takes a cache-sized block of them at a time.

A step always has room for the same number of examples. Where a batch has fewer, the rest get no weight.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from distlm import randomness
from distlm.kernels.dropout import LEVELS, dropout_mask, threshold_of
from distlm.kernels.elementwise import cross_entropy, plus_product, times
from distlm.kernels.products import transpose
from distlm.kernels.scratch import LINE, Scratch, cut, padded
from distlm.step.back_end import Plan
from distlm.step.compiled.rows import (
    integers,
    put,
)
from distlm.step.shard import Shard

_TASKS_A_THREAD, _TASK_EXAMPLES, _PARTIAL_SUM_WEIGHTS = 8, 128, 2**23
_WAVE_EXAMPLES_AN_OWNER = 1024


def wave_edges(examples: int, data_shards: int, threads: int) -> list[int]:
    """Return the edges of the waves in which a worker takes its examples, as `step` describes.

    There is one wave, unless three would each keep the threads busy and still send each owner long messages.
    """
    is_split = data_shards > 1 and examples >= max(
        _WAVE_EXAMPLES_AN_OWNER * data_shards, 4 * _TASK_EXAMPLES * threads
    )
    quarter = examples // (4 * LINE) * LINE
    return [0, quarter, examples - quarter, examples] if is_split else [0, examples]


def task_count(examples: int, threads: int, weights: int) -> int:
    """Return how many tasks to cut the examples into, if each keeps its own sums for so many weights.

    Several tasks a thread even out the threads' speeds, but small ones spend too much time on their sums.
    """
    rounds = min(
        _TASKS_A_THREAD,
        examples // (_TASK_EXAMPLES * threads),
        _PARTIAL_SUM_WEIGHTS // (weights * threads + 1),
    )
    return min(threads * max(rounds, 1), -(-examples // LINE)) if threads > 1 else 1


class Examples:
    """This holds what the step keeps for each example, and makes the calls that all output layers share."""

    def __init__(self, shard: Shard, threads: int) -> None:
        config, data_shards = shard.config, shard.mesh.data.size
        self._config, self._threshold = config, threshold_of(config.model.dropout)
        self._encoder_weights = sum(parameter.value.numel() for parameter in shard.encoder_parameters)
        self.size = -(-config.train.batch_size // (data_shards * LINE)) * LINE
        self.first, self.threads = shard.share.start, threads
        self.wave_edges = np.array(
            wave_edges(self.size, data_shards if shard.output.is_sparse else 1, threads)
        )
        self.z = padded(self.size, shard.encoder.width + 1)
        self.z[:, -1] = 1
        self.weights, self.losses, self.grad_target = np.zeros((3, self.size), np.float32)
        self._streams = defaultdict[str, np.ndarray](lambda: integers(3))  # Recording adds the names.

    def waves(self, output_weights: int) -> list[list[slice]]:
        """Return each wave's tasks. Those of one number share their sums for the encoder and the output."""
        edges = self.wave_edges.tolist()
        count = task_count(edges[1], self.threads, self._encoder_weights + output_weights)
        return [cut(slice(*pair), count, LINE) for pair in pairwise(edges)]

    def plan(self, plan: Plan) -> None:
        put(plan, self.weights, np.full(plan.size, 1 / self._config.train.batch_size, np.float32), 0)
        for name, stream in self._streams.items():
            key = randomness.philox_key(plan.dropout_key(name))
            put(plan, stream, np.append(key.view(np.int64), plan.first))

    def mask(self, block: slice, scratch: Scratch, name: str, width: int) -> np.ndarray | None:
        if not self._threshold:
            return None
        mask, scale = scratch.take(block.stop - block.start, width), LEVELS / (LEVELS - self._threshold)
        dropout_mask(mask, self._streams[name], block.start, self._threshold, scale)
        return mask

    def finish(
        self,
        block: slice,
        sums: np.ndarray,
        target_rows: np.ndarray,
        target_logits: np.ndarray,
        grad_total: np.ndarray,
        scratch: Scratch,
        target_is_apart: bool = False,
    ) -> np.ndarray:
        """Write the losses and the gradients on s and on the targets' logits. Return that on the states."""
        losses = self.losses[block]
        grad_target = self.grad_target[block]
        penalty = self._config.softmax.normalizer_penalty
        inputs = sums[-2], sums[-1], target_logits, self.weights[block], penalty, float(target_is_apart)
        cross_entropy(losses, grad_total, grad_target, *inputs)
        grad_states = scratch.take(len(losses), len(sums) - 2)
        transpose(grad_states, sums[:-2])
        times(grad_states, grad_states, grad_total[:, None])
        plus_product(grad_states, grad_states, target_rows[:, :-1], grad_target[:, None])
        return grad_states


Encode = Callable[[int, slice, Scratch], Callable[[np.ndarray], None]]
"""This writes z for a block of a task. What it returns takes the gradient on the states down to x."""
