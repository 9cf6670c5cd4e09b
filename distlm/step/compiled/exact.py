"""This is the compiled form of `model/softmax/exact.py`, whose steps 1 to 3 it follows.

Threads divide the rows among themselves as vocabulary shards do, and their sums are combined in the same way.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain

import numpy as np
import torch

from distlm.kernels.elementwise import copy, plus_product, shifted_exp, times
from distlm.kernels.products import multiply, transpose
from distlm.kernels.rows import dot_rows
from distlm.kernels.scratch import LINE, Scratch, blocks, cut, padded, zeros
from distlm.kernels.tape import Tape
from distlm.kernels.update import gather_rows
from distlm.model.compiled import sweep
from distlm.model.softmax import OutputLayer
from distlm.model.softmax.exact import CPU_SCRATCH_MIB
from distlm.parallel.ownership import positions_in
from distlm.step.back_end import Plan
from distlm.step.compiled.examples import Encode, Examples
from distlm.step.compiled.rows import (
    CompiledOps,
    integers,
    padded_with_missing,
    put,
)

_BLOCK_EXAMPLES, _PARTS_A_THREAD = 64, 6
_MOST_TILES = 2**15  # This bounds the size of the tape, where both the vocabulary and the batch are large.


class CompiledExact:
    rounds = 1  # Step 1 needs all the examples' states at once.

    @staticmethod
    def candidates(layer: OutputLayer) -> int:
        return 0

    def __init__(self, layer: OutputLayer, examples: Examples, ops: CompiledOps) -> None:
        self._layer, self._examples, self._threads = layer, examples, examples.threads
        self._table, size = layer.table.value.numpy(), examples.size
        self._columns = blocks(size, sweep.COLUMNS, 2 * LINE)
        self._tiles = sweep.tiles(self._table, max(_MOST_TILES // len(self._columns), 1))

        dense = ops.dense(layer.table)
        dense.blocks, dense.start = self._tiles, self._start_gradient
        self._targets, self._scatter = integers(size), dense.new_scatter(examples.z, examples.grad_target)
        self._z = padded(self._table.shape[1], size)  # (D, B)
        self._grad_total = np.zeros(size, np.float32)

        # Each tile's P is kept for step 3, with its shift in one more row, as far as the scratch memory goes.
        widest = self._columns[0].stop
        room = int((layer.config.scratch_mib or CPU_SCRATCH_MIB) * 2**20) // padded(1, widest).strides[0]
        memory = padded(min(room, (len(self._table) + len(self._tiles)) * len(self._columns)), widest)
        self._kept: dict[tuple[int, int], np.ndarray] = {}
        for columns in self._columns:
            for tile in self._tiles:
                if (rows := tile.stop - tile.start + 1) <= len(memory):
                    self._kept[tile.start, columns.start] = memory[:rows, : columns.stop - columns.start]
                    memory = memory[rows:]

    def plan(self, plan: Plan, targets: np.ndarray, contexts: np.ndarray) -> None:
        positions = positions_in(self._layer.table.rows, targets)
        put(plan, self._targets, padded_with_missing(positions, len(self._targets)))
        self._scatter.plan(plan, positions)

    def record(self, tape: Tape, number: int, encode: Encode) -> None:
        examples, (width, size) = self._examples, self._z.shape
        tasks = list(chain(*examples.rounds))
        # One message to the other shards holds the sums, and then the rows of the targets that are here.
        messages = zeros(1 + self._layer.axis.size, (2 * width + 1) * size)
        all_sums = messages[:, : (width + 1) * size].reshape(-1, width + 1, size)
        all_targets = messages[:, (width + 1) * size :].reshape(-1, size, width)
        self._sums, target_rows = all_sums[0], all_targets[0]
        backwards: list[list[tuple[slice, Callable[[np.ndarray], None]]]] = []

        for at, task in enumerate(tasks):
            backwards.append([])
            with tape.task():
                for block in blocks(task, _BLOCK_EXAMPLES, LINE):
                    backwards[-1].append((block, encode(at, block, Scratch())))
                    transpose(self._z[:, block], examples.z[block])
                    gather_rows(target_rows[block], self._table, self._targets[block])
        tape.barrier()
        parts = self._record_sweeps(tape)
        tape.barrier()
        if self._layer.axis.size > 1:
            for task in tasks:
                with tape.task():
                    sweep.combine(self._sums[:, task], parts[:, :, task])
            tape.call(partial(self._layer.axis.gather, *map(torch.from_numpy, (messages[0], messages[1:]))))
            parts = all_sums[1:]

        for task, own in zip(tasks, backwards, strict=True):
            scratch = Scratch()
            with tape.task():
                sweep.combine(self._sums[:, task], parts[:, :, task])
                for shard, rows in enumerate(all_targets[1:] if self._layer.axis.size > 1 else ()):
                    plus_product(target_rows[task], rows[task], target_rows[task], float(shard > 0))
                for block, backward in own:
                    logits, sums = scratch.take(1, block.stop - block.start)[0], self._sums[:, block]
                    dot_rows(logits, examples.z[block], target_rows[block])
                    rows, grad_total = target_rows[block], self._grad_total[block]
                    backward(examples.finish(block, sums, rows, logits, grad_total, scratch))

    def _record_sweeps(self, tape: Tape) -> np.ndarray:
        """Record step 1, with a task for each block of examples and each part of the rows."""
        wanted = -(-_PARTS_A_THREAD * self._threads // len(self._columns)) if self._threads > 1 else 1
        shares = cut(len(self._tiles), wanted)
        parts, spare = sweep.new_sums(len(shares), len(self._z) + 1, self._z.shape[1]), Scratch()
        for columns in self._columns:
            for share, sums in zip(shares, parts[:, :, columns], strict=True):
                scratch = spare if self._threads == 1 else Scratch()
                with tape.task():
                    sweep.clear(sums)
                    for tile in self._tiles[share]:
                        rows, kept = self._table[tile], self._kept.get((tile.start, columns.start))
                        logits = (
                            scratch.rewind().take(len(rows), sums.shape[1]) if kept is None else kept[:-1]
                        )
                        multiply(logits, rows, self._z[:, columns])
                        sweep.add_tile(sums, logits, rows)
                        if kept is not None:
                            copy(kept[-1], sums[-1])
        return parts

    def _start_gradient(self, gradient: np.ndarray, tile: slice, scratch: Scratch) -> None:
        """Make the calls of step 3 for a tile, except for the targets, which are scattered afterwards."""
        widest, width = self._columns[0].stop, self._table.shape[1]
        buffers = scratch.take(1, widest)[0], scratch.take(widest, width), scratch.take(len(gradient), widest)
        for columns in self._columns:
            size = columns.stop - columns.start
            shift = self._sums[-1, columns]
            grad_total = self._grad_total[columns]
            scale, z, powers = buffers[0][:size], buffers[1][:size], buffers[2][:, :size]
            if (kept := self._kept.get((tile.start, columns.start))) is None:
                z = self._examples.z[columns]
                multiply(powers, self._table[tile], self._z[:, columns])
                shifted_exp(powers, powers, shift, grad_total)
            else:
                powers = kept[:-1]
                shifted_exp(scale, kept[-1], shift, grad_total)
                times(z, self._examples.z[columns], scale[:, None])
            multiply(gradient, powers, z, gradient if columns.start else None)
