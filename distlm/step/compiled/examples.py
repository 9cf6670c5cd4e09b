"""A worker's examples are cut into tasks, and a task takes a cache-sized block of them at a time.

A step always has room for the same number of examples. Where a batch has fewer, the rest get no weight.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from distlm import randomness
from distlm.kernels.dropout import LEVELS, dropout_mask, threshold_of
from distlm.kernels.elementwise import cross_entropy, plus_product, times
from distlm.kernels.products import transpose
from distlm.kernels.scratch import LINE, Scratch, padded
from distlm.step.back_end import Plan
from distlm.step.compiled.division import Division, PartialSums, Products, fewest_rounds
from distlm.step.compiled.rows import CompiledDense, integers, put
from distlm.step.shard import Shard


class Examples:
    """This holds what the step keeps for each example, and makes the calls that all output layers share."""

    def __init__(self, shard: Shard, threads: int, candidates: int) -> None:
        """A task multiplies its examples with so many rows of the output layer."""
        config, data_shards = shard.config, shard.mesh.data.size
        self._config, self._threshold = config, threshold_of(config.model.dropout)
        self.size = -(-config.train.batch_size // (data_shards * LINE)) * LINE
        self.first, self.threads = shard.share.start, threads
        self.z = padded(self.size, shard.encoder.width + 1)
        self.z[:, -1] = 1
        self.weights, self.losses, self.grad_target = np.zeros((3, self.size), np.float32)
        self._streams = defaultdict[str, np.ndarray](lambda: integers(3))  # Recording adds the names.

        weights = sum(parameter.value.numel() for parameter in shard.encoder_parameters)
        weights += candidates * self.z.shape[1]
        rounds = fewest_rounds(config.train.late_rows, data_shards, shard.output.is_sparse)
        self.division = Division.of(self.size, threads, weights, rounds)
        self.rounds, self.products = self.division.of_examples(self.size), Products(self.division, weights)

    def copy_of(self, task: int) -> int:
        """Return the copy of the gradients that a task adds to, given its number in its round."""
        return task % self.division.copies

    def partial_sums(self, table: CompiledDense) -> PartialSums:
        sums = PartialSums(self.division.copies, table.shape[0], table.shape[1], self.products)
        table.add_copies(sums.stacked)
        return sums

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
