"""These are the compiled forms of the sampled and the tree softmax.

Both multiply every example with a small table of candidates, the draws or the classes. So a thread takes a
block of examples through the whole network and back, and only reads weights.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from distlm.kernels.elementwise import copy, times
from distlm.kernels.products import multiply, transpose
from distlm.kernels.rows import add_rows, dot_rows
from distlm.kernels.scratch import LINE, Scratch, blocks, padded
from distlm.kernels.softmax import add_own_terms, exclude, own_gradients, ragged_cross_entropy
from distlm.kernels.tape import Tape
from distlm.kernels.update import gather_rows
from distlm.model.compiled import sweep
from distlm.model.softmax.sampled import SampledSoftmax
from distlm.model.softmax.tree import TreeSoftmax
from distlm.ragged import Ragged, ranges
from distlm.step.back_end import Plan
from distlm.step.compiled.division import PartialSums
from distlm.step.compiled.examples import Encode, Examples
from distlm.step.compiled.rows import (
    CompiledOps,
    CompiledSet,
    integers,
    padded_with_missing,
    put,
)

_Train = Callable[[slice, Scratch], np.ndarray]
"""This writes a block's losses, and returns the gradient on its states."""


class _Block(NamedTuple):
    """This holds the softmax of a block of examples while it is taken. `sums` are those of a `sweep`."""

    examples: slice
    columns: np.ndarray  # This is z, transposed.
    sums: np.ndarray
    target_rows: np.ndarray
    target_logits: np.ndarray
    grad_total: np.ndarray


class _Pairs:
    """A pair is an example and a row that it reads by itself. An example's pairs are consecutive."""

    def __init__(self, examples: Examples, rows: CompiledSet, most_each: int) -> None:
        most = examples.size * most_each
        self.logits = np.zeros(most, np.float32)
        self._example_of = integers(most)
        self.starts = integers(examples.size + 1)
        self.use = rows.new_use(examples.z, self.logits, self._example_of)

    def plan(self, plan: Plan, pairs: Ragged) -> None:
        put(plan, self.starts, pairs.firsts, len(pairs.values))
        put(plan, self._example_of, pairs.owners)
        self.use.plan(plan, pairs.values)


class _CompiledSparse:
    def __init__(self, examples: Examples) -> None:
        self._examples, self.rounds = examples, len(examples.rounds)
        self._scratches = [[Scratch() for _ in examples.rounds[0]] for _ in range(2)]

    def record(self, tape: Tape, number: int, encode: Encode) -> None:
        """Deferred products read a round's scratch space during the next round, which so needs its own."""
        _, _, most, defers = self._examples.division
        for at, task in enumerate(self._examples.rounds[number]):
            scratch = self._scratches[number % 2 if defers else 0][at].rewind()
            with tape.task():
                for part, train in self._parts(at, task):
                    for block in blocks(part, most, LINE):
                        backward = encode(at, block, scratch if defers else scratch.rewind())
                        backward(train(block, scratch))

    def _parts(self, number: int, task: slice) -> Iterator[tuple[slice, _Train]]:
        """Divide a task's examples into parts that each have one table of candidates."""
        raise NotImplementedError

    def _targets(self, block: slice, scratch: Scratch, table: np.ndarray, targets: np.ndarray) -> _Block:
        """Begin a block's softmax. `targets` are positions in the table."""
        z = self._examples.z[block]
        size, width = z.shape
        columns, sums = scratch.take(width, size), scratch.take(width + 1, size)
        rows = scratch.take(size, width)
        transpose(columns, z)
        gather_rows(rows, table, targets)
        dot_rows(logits := scratch.take(1, size)[0], z, rows)
        sweep.clear(sums)
        return _Block(block, columns, sums, rows, logits, scratch.take(1, size)[0])

    def _finish(
        self, work: _Block, scratch: Scratch, logits: np.ndarray, candidates: np.ndarray, is_apart: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn the logits into powers. Return the gradient on the states, and what the powers multiply."""
        block, _, sums, rows, target_logits, grad_total = work
        sweep.add_tile(sums, logits, candidates)
        grad_states = self._examples.finish(block, sums, rows, target_logits, grad_total, scratch, is_apart)
        times(rows, self._examples.z[block], grad_total[:, None])
        return grad_states, rows


class CompiledSampled(_CompiledSparse):
    """A part is the examples of one block of draws that share a copy of its gradients."""

    @staticmethod
    def candidates(layer: SampledSoftmax) -> int:
        return layer.most_drawn

    def __init__(self, layer: SampledSoftmax, examples: Examples, ops: CompiledOps) -> None:
        super().__init__(examples)
        self._layer, self._rows = layer, ops.working_set(layer.table)
        most, width = layer.most_drawn, examples.z.shape[1]
        self._blocks = layer.blocks_of(examples.first, examples.size)
        tasks = () if examples.division.defers else chain(*examples.rounds)
        starts = sorted({part.start for part in chain(self._blocks.values(), tasks)})
        self._edges = np.array([*starts, examples.size])
        self._block_of = np.searchsorted([part.stop for part in self._blocks.values()], starts, "right")
        self._partial_sums = PartialSums(len(self._block_of), most, width, examples.products)
        self._draws = self._rows.new_use(self._partial_sums.stacked)
        self._log_weights = np.zeros((len(self._block_of), most), np.float32)
        self._candidates = [padded(most, width) for _ in examples.rounds[0]]

        self._own = self._rows.new_use(examples.z, examples.grad_target)
        self._target_columns = integers(examples.size)
        words = layer.config.context_words
        self._context = _Pairs(examples, self._rows, words) if words else None
        self._context_columns = integers(examples.size * words)

    def plan(self, plan: Plan, targets: np.ndarray, contexts: np.ndarray) -> None:
        layer, examples = self._layer, self._examples
        drawn, log_weights = layer.draws(plan.key, self._blocks)
        put(plan, self._log_weights, log_weights[self._block_of])
        self._draws.plan(plan, drawn[self._block_of].ravel())
        columns = partial(layer.columns_of, blocks=self._blocks, drawn=drawn)
        self._own.plan(plan, padded_with_missing(targets, examples.size))
        put(plan, self._target_columns, columns(targets, np.arange(len(targets))), -1)
        if self._context:
            rows = layer.context_rows(contexts, targets)
            sizes = (is_kept := rows >= 0).sum(1)
            pairs = ranges(sizes, sizes)._replace(values=rows[is_kept].astype(np.int64))
            self._context.plan(plan, pairs)
            put(plan, self._context_columns, columns(pairs.values, pairs.owners))

    def _parts(self, number: int, task: slice) -> Iterator[tuple[slice, _Train]]:
        first = self._edges.searchsorted(task.start, "right") - 1
        for part in range(first, self._edges.searchsorted(task.stop)):
            slots = self._draws.slots.reshape(self._log_weights.shape)[part]
            gather_rows(candidates := self._candidates[number], self._rows.values, slots)
            start, stop = self._edges[part : part + 2].clip(task.start, task.stop).tolist()
            yield slice(start, stop), partial(self._train, part, candidates)

    def _train(self, part: int, candidates: np.ndarray, block: slice, scratch: Scratch) -> np.ndarray:
        """The target and the context's words have terms of their own, and are left out of the candidates."""
        table, context = self._rows.values, self._context
        work = self._targets(block, scratch, table, self._own.slots[block])
        copy(work.sums[-2], 1.0)
        copy(work.sums[-1], work.target_logits)
        powers = scratch.take(len(candidates), block.stop - block.start)
        multiply(powers, candidates, work.columns, self._log_weights[part][:, None])
        exclude(powers, self._target_columns[block])
        if context:
            starts = context.starts[block.start : block.stop + 1]
            dot_rows(context.logits, self._examples.z[block], table, context.use.slots, starts)
            add_own_terms(work.sums[-2:], powers, context.logits, self._context_columns, starts)
        grad_states, scaled = self._finish(work, scratch, powers, candidates, is_apart=True)
        if context:
            own_gradients(context.logits, work.sums[-1], work.grad_total, starts)
            add_rows(grad_states, table, context.use.slots, starts, context.logits)
        self._partial_sums.add_product(part, powers, scaled)
        return grad_states


class CompiledTree(_CompiledSparse):
    """Each example is paired with the rows of its target's class."""

    @staticmethod
    def candidates(layer: TreeSoftmax) -> int:
        return layer.order.classes

    def __init__(self, layer: TreeSoftmax, examples: Examples, ops: CompiledOps) -> None:
        super().__init__(examples)
        self._order, self._class_rows, size = layer.order, layer.classes.table.value.numpy(), examples.size
        dense = ops.dense(layer.classes.table)
        self._partial_sums = examples.partial_sums(dense)
        self._classes = integers(size)
        self._class_scatter = dense.new_scatter(examples.z, examples.grad_target)

        self._places, self._rows = integers(size), ops.working_set(layer.table)
        self._pairs = _Pairs(examples, self._rows, int(layer.order.sizes.max()))

    def plan(self, plan: Plan, targets: np.ndarray, contexts: np.ndarray) -> None:
        classes = self._order.classes_of(targets)
        put(plan, self._classes, classes, -1)
        put(plan, self._places, targets - self._order.edges[classes])
        self._class_scatter.plan(plan, classes)
        self._pairs.plan(plan, ranges(self._order.edges[classes], self._order.sizes[classes]))

    def _parts(self, number: int, task: slice) -> Iterator[tuple[slice, _Train]]:
        yield task, partial(self._train, self._examples.copy_of(number))

    def _train(self, own_copy: int, block: slice, scratch: Scratch) -> np.ndarray:
        work = self._targets(block, scratch, self._class_rows, self._classes[block])
        powers = scratch.take(len(self._class_rows), block.stop - block.start)
        multiply(powers, self._class_rows, work.columns)
        grad_states, scaled = self._finish(work, scratch, powers, self._class_rows, is_apart=False)
        self._partial_sums.add_product(own_copy, powers, scaled)
        examples, rows = self._examples, self._rows.values
        logits, slots = self._pairs.logits, self._pairs.use.slots
        starts = self._pairs.starts[block.start : block.stop + 1]
        dot_rows(logits, examples.z[block], rows, slots, starts)
        losses, weights = examples.losses[block], examples.weights[block]
        ragged_cross_entropy(logits, losses, starts, self._places[block], weights)
        add_rows(grad_states, rows, slots, starts, logits)
        return grad_states
