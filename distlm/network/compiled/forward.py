"""Validation and scoring run the forward kernels of training on batches of any size.

An example's result depends neither on its batch nor on the number of threads.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distlm.kernels.elementwise import copy
from distlm.kernels.products import multiply, transpose
from distlm.kernels.scratch import LINE, Scratch, blocks, cut, padded
from distlm.kernels.tape import Tape
from distlm.kernels.update import read_rows
from distlm.network.compiled import forward_threads, sweep
from distlm.network.compiled.encoder import CompiledEncoder, is_compiled
from distlm.network.encoders import Encoder
from distlm.network.parameter import Parameter

_MOST_EXAMPLES, _ENCODED_TOGETHER = 512, 48
_PARTS, _MOST_TILES = 32, 4096


class _Recording(NamedTuple):
    tape: Tape
    inputs: np.ndarray
    outputs: np.ndarray


class _Replayed:
    """This maps rows to rows, by replaying a tape that is recorded once for each of a few batch sizes."""

    def __init__(self) -> None:
        self._recordings: dict[int, _Recording] = {}
        self._lock = threading.Lock()

    def _record(self, size: int, width: int) -> _Recording:
        raise NotImplementedError

    def _replay(self, inputs: np.ndarray) -> np.ndarray:
        results = []
        with self._lock:
            for start in range(0, max(len(inputs), 1), _MOST_EXAMPLES):
                part = inputs[start : start + _MOST_EXAMPLES]
                step = max(LINE, 2 ** (len(part).bit_length() - 2))
                size = max(-(-len(part) // step), 1) * step
                if size not in self._recordings:
                    self._recordings[size] = self._record(size, inputs.shape[1])
                recording = self._recordings[size]
                recording.inputs[: len(part)] = part
                recording.tape.run(forward_threads.get() or torch.get_num_threads())
                results.append(recording.outputs[: len(part)].copy())
        return results[0] if len(results) == 1 else np.concatenate(results)


class _CompiledStates(_Replayed):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self._encoder, self._width, packing = CompiledEncoder(encoder), encoder.width, Tape()
        self._encoder.record_packing(packing, training=False)
        packing.run(1)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._replay(x.numpy()))

    def _record(self, size: int, width: int) -> _Recording:
        tape, x, states = Tape(), padded(size, width), padded(size, self._width)
        for block in blocks(size, _ENCODED_TOGETHER, 2):
            with tape.task():
                self._encoder.forward(states[block], x[block], Scratch())
        return _Recording(tape, x, states)


def without_gradients(encoder: Encoder) -> Callable[[Tensor], Tensor]:
    """Return a function from x to the states. It is valid until the encoder's weights change."""
    return _CompiledStates(encoder) if is_compiled(encoder) else torch.no_grad()(encoder)


class CompiledSums(_Replayed):
    """This sweeps a worker's rows of a table, and returns each state's s above its shift."""

    def __init__(self, table: Parameter) -> None:
        super().__init__()
        self._table, self._log_decay = table, np.zeros(1)
        self._tiles = sweep.tiles(table.value.numpy(), _MOST_TILES)
        self._parts = [(self._tiles[part], Scratch()) for part in cut(len(self._tiles), _PARTS)]

    def __call__(self, states: Tensor) -> Tensor:
        self._log_decay[0] = self._table.applied_decay()
        return torch.from_numpy(np.ascontiguousarray(self._replay(states.numpy()).T))

    def _record(self, size: int, width: int) -> _Recording:
        tape, states, z = Tape(), padded(size, width), padded(width + 1, size)
        parts, total = sweep.new_sums(len(self._parts), 2, size), padded(2, size)
        with tape.task():
            transpose(z[:-1], states)
            copy(z[-1], 1.0)
        tape.barrier()
        for sums, (tiles, scratch) in zip(parts, self._parts, strict=True):
            with tape.task():
                sweep.clear(sums)
                for tile in tiles:
                    rows = self._decayed(tile, scratch.rewind())
                    logits = scratch.take(len(rows), sweep.COLUMNS)
                    for columns in blocks(size, sweep.COLUMNS, 2 * LINE):
                        multiply(used := logits[:, : columns.stop - columns.start], rows, z[:, columns])
                        sweep.add_tile(sums[:, columns], used, rows)
        tape.barrier()
        with tape.task():
            sweep.combine(total, parts)
        return _Recording(tape, states, total.T)

    def _decayed(self, tile: slice, scratch: Scratch) -> np.ndarray:
        table, stored = self._table, self._table.value.numpy()[tile]
        if table.marker is None:
            return stored
        rows, anchor = (
            scratch.take(*stored.shape),
            None if table.anchor is None else table.anchor.numpy()[tile],
        )
        read_rows(
            rows, stored, None, stored.shape[1] - 1, self._log_decay, table.marker.numpy()[tile], anchor
        )
        return rows
