"""These are the compiled forms of the sampled and the tree softmax.

Both multiply every example with a small table of candidates, the draws or the classes. So a thread takes a
block of examples through the whole network and back, and only reads weights.
"""

import numpy as np

from distlm.kernels.elementwise import copy, times
from distlm.kernels.products import multiply, transpose
from distlm.kernels.rows import add_rows, dot_rows
from distlm.kernels.scratch import LINE, Scratch, blocks
from distlm.kernels.softmax import add_own_terms, exclude, own_gradients, ragged_cross_entropy
from distlm.kernels.tape import Tape
from distlm.kernels.update import gather_rows
from distlm.model.compiled import sweep
from distlm.model.softmax.sampled import SampledSoftmax
from distlm.model.softmax.tree import TreeSoftmax
from distlm.ragged import Ragged, ranges
from distlm.step.back_end import Plan
from distlm.step.compiled.examples import Encode, Examples
from distlm.step.compiled.rows import (
    CompiledOps,
    CompiledSet,
    PartialSums,
    integers,
    padded_with_missing,
    put,
)

_BLOCK_EXAMPLES = 96


class _Pairs:
    """A pair is an example and a row that it reads by itself. An example's pairs are consecutive."""

    def __init__(self, examples: Examples, rows: CompiledSet, most_each: int) -> None:
        self._examples, most = examples, examples.size * most_each
        self.logits = np.zeros(most, np.float32)
        self._example_of = integers(most)
        self.starts = integers(examples.size + 1)
        self.use = rows.new_use(examples.z, self.logits, self._example_of)

    def plan(self, plan: Plan, pairs: Ragged) -> None:
        put(plan, self.starts, pairs.firsts, len(pairs.values))
        put(plan, self._example_of, pairs.owners)
        self.use.plan(plan, pairs.values, pairs.owners.searchsorted(self._examples.wave_edges))


class _CompiledSparse:
    _partial_sums: PartialSums

    def __init__(self, examples: Examples, candidates: int) -> None:
        self._examples, self.waves = examples, examples.waves(candidates * examples.z.shape[1])
        self._scratches = [Scratch() for _ in self.waves[0]]

    def record(self, tape: Tape, tasks: list[slice], encode: Encode) -> None:
        for number, (task, scratch) in enumerate(zip(tasks, self._scratches, strict=True)):
            with tape.task():
                for block in blocks(task, _BLOCK_EXAMPLES, LINE):
                    backward = encode(number, block, scratch.rewind())
                    backward(self._train(number, block, scratch))

    def _train(self, task: int, block: slice, scratch: Scratch) -> np.ndarray:
        """Write a block's losses, and return the gradient on its states."""
        raise NotImplementedError

    def _softmax(
        self,
        task: int,
        block: slice,
        scratch: Scratch,
        table: np.ndarray,
        targets: np.ndarray,
        log_weights: np.ndarray | None = None,
        own: _Pairs | None = None,
    ) -> np.ndarray:
        """Take the softmax over a table, in which `targets` are positions.

        With `log_weights`, only that many of the first rows are candidates. The target then has a term of
        its own in the normaliser, and is left out of the candidates. So are the rows in `own`.
        """
        z, is_sampled = self._examples.z[block], log_weights is not None
        size, width = z.shape
        candidates = table if log_weights is None else table[: len(log_weights)]
        columns = scratch.take(width, size)
        sums = scratch.take(width + 1, size)
        target_rows = scratch.take(size, width)
        target_logits, grad_total = scratch.take(2, size)
        transpose(columns, z)
        gather_rows(target_rows, table, targets)
        dot_rows(target_logits, z, target_rows)
        sweep.clear(sums)
        if is_sampled:
            copy(sums[-2], 1.0)
            copy(sums[-1], target_logits)

        powers = scratch.take(len(candidates), size)
        multiply(powers, candidates, columns, None if log_weights is None else log_weights[:, None])
        if is_sampled:
            exclude(powers, targets)
        if own:
            starts = own.starts[block.start : block.stop + 1]
            dot_rows(own.logits, z, table, own.use.slots, starts)
            add_own_terms(sums[-2:], powers, own.logits, own.use.slots, starts)
        sweep.add_tile(sums, powers, candidates)
        grad_states = self._examples.finish(
            block, sums, target_rows, target_logits, grad_total, scratch, is_sampled
        )
        if own:
            own_gradients(own.logits, sums[-1], grad_total, starts)
            add_rows(grad_states, table, own.use.slots, starts, own.logits)
        times(target_rows, z, grad_total[:, None])
        self._partial_sums.add_product(task, powers, target_rows)
        return grad_states


class CompiledSampled(_CompiledSparse):
    def __init__(self, layer: SampledSoftmax, examples: Examples, ops: CompiledOps) -> None:
        most = min(layer.config.samples, layer.order.size)
        super().__init__(examples, most)
        self._layer, self._rows = layer, ops.working_set(layer.table)
        self._partial_sums = PartialSums(len(self.waves[0]), most, examples.z.shape[1])
        self._draws = self._rows.new_use(self._partial_sums.stacked, copies=len(self.waves[0]))
        self._targets = self._rows.new_use(examples.z, examples.grad_target)
        self._log_weights, words = np.zeros(most, np.float32), layer.config.context_words
        self._context = _Pairs(examples, self._rows, words) if words else None

    def plan(self, plan: Plan, targets: np.ndarray, contexts: np.ndarray) -> None:
        drawn, log_weights = self._layer.draws(plan.key)
        put(plan, self._log_weights, log_weights)
        self._draws.plan(plan, drawn)  # They are distinct, so they take the first slots.
        self._targets.plan(plan, padded_with_missing(targets, self._examples.size), self._examples.wave_edges)
        if self._context:
            rows = self._layer.context_rows(contexts, targets)
            sizes = (is_kept := rows >= 0).sum(1)
            self._context.plan(plan, ranges(sizes, sizes)._replace(values=rows[is_kept].astype(np.int64)))

    def _train(self, task: int, block: slice, scratch: Scratch) -> np.ndarray:
        return self._softmax(
            task,
            block,
            scratch,
            self._rows.values,
            self._targets.slots[block],
            self._log_weights,
            self._context,
        )


class CompiledTree(_CompiledSparse):
    """Each example is paired with the rows of its target's class."""

    def __init__(self, layer: TreeSoftmax, examples: Examples, ops: CompiledOps) -> None:
        super().__init__(examples, layer.order.classes)
        self._order, self._class_rows, size = layer.order, layer.classes.table.value.numpy(), examples.size
        dense = ops.dense(layer.classes.table)
        self._partial_sums = dense.new_partial_sums(len(self.waves[0]))
        self._classes = integers(size)
        self._class_scatter = dense.new_scatter(examples.z, examples.grad_target)

        self._targets, self._rows = integers(size), ops.working_set(layer.table)
        self._pairs = _Pairs(examples, self._rows, int(layer.order.sizes.max()))

    def plan(self, plan: Plan, targets: np.ndarray, contexts: np.ndarray) -> None:
        classes = self._order.classes_of(targets)
        put(plan, self._classes, classes, -1)
        put(plan, self._targets, targets - self._order.edges[classes])
        self._class_scatter.plan(plan, classes)
        self._pairs.plan(plan, ranges(self._order.edges[classes], self._order.sizes[classes]))

    def _train(self, task: int, block: slice, scratch: Scratch) -> np.ndarray:
        grad_states = self._softmax(task, block, scratch, self._class_rows, self._classes[block])
        examples = self._examples
        rows = self._rows.values
        logits = self._pairs.logits
        slots = self._pairs.use.slots
        starts = self._pairs.starts[block.start : block.stop + 1]
        dot_rows(logits, examples.z[block], rows, slots, starts)
        ragged_cross_entropy(
            logits, examples.losses[block], starts, self._targets[block], examples.weights[block]
        )
        add_rows(grad_states, rows, slots, starts, logits)
        return grad_states
