"""Validation and scoring run the forward kernels of training on batches of any size.

An example's result depends neither on its batch nor on the number of threads.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distlm.forks import shared_state
from distlm.kernels.elementwise import copy
from distlm.kernels.products import multiply, transpose
from distlm.kernels.scratch import LINE, Scratch, blocks, cut, padded
from distlm.kernels.tape import Tape
from distlm.kernels.update import read_rows
from distlm.network.compiled import forward_threads, sweep
from distlm.network.compiled.encoder import CompiledEncoder, is_compiled
from distlm.network.compiled.long import CompiledAverages, CompiledLongEncoder
from distlm.network.devices import to_device
from distlm.network.encoders import Encoder, keep_all
from distlm.network.encoders.long import LongEncoder
from distlm.network.parameter import Parameter
from distlm.network.runs import runs_of

LookUp = Callable[[np.ndarray], Tensor]
"""This maps rows of word ids to rows of their features, side by side."""

_MOST_EXAMPLES, _ENCODED_TOGETHER, _AVERAGED_TOGETHER = 512, 48, 64
_PARTS, _MOST_TILES = 32, 4096


class _Recording(NamedTuple):
    tape: Tape
    inputs: np.ndarray
    outputs: np.ndarray


class _Replayed:
    """This maps rows to rows, by replaying a tape that is recorded once for each of a few batch sizes."""

    def __init__(self) -> None:
        self._recordings: dict[int, _Recording] = {}

    def _record(self, size: int, width: int) -> _Recording:
        raise NotImplementedError

    def _replay(self, inputs: np.ndarray) -> np.ndarray:
        results = []
        with shared_state:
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
        self._encoder, self._width = compiled(encoder).packed(), encoder.width

    def __call__(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._replay(x.numpy()))

    def _record(self, size: int, width: int) -> _Recording:
        tape, x, states = Tape(), padded(size, width), padded(size, self._width)
        for block in blocks(size, _ENCODED_TOGETHER, 2):
            with tape.task():
                self._encoder.forward(states[block], x[block], Scratch())
        return _Recording(tape, x, states)


class _LongStates:
    """The averages are taken without a tape, because the runs differ from call to call."""

    def __init__(self, encoder: LongEncoder, start_mark: int) -> None:
        self._encoder, self._start_mark, self._states = encoder, start_mark, _CompiledStates(encoder)

    def __call__(self, contexts: np.ndarray, look_up: LookUp) -> Tensor:
        words, *rows = runs_of(contexts, self._start_mark, slice(None, None, _AVERAGED_TOGETHER))
        averages, scratch = CompiledAverages(self._encoder, contexts.shape[1]), Scratch()
        features = look_up(words[:, None]).numpy()
        runs = np.stack(rows)
        x = padded(len(contexts), averages.inputs)
        for start in range(0, len(contexts), _AVERAGED_TOGETHER):
            block = slice(start, start + _AVERAGED_TOGETHER)
            averages.forward(x[block], features, runs[:, block], scratch.rewind())
        return self._states(torch.from_numpy(x))


def compiled(encoder: Encoder) -> CompiledEncoder:
    return CompiledLongEncoder(encoder) if isinstance(encoder, LongEncoder) else CompiledEncoder(encoder)


def without_gradients(encoder: Encoder, start_mark: int) -> Callable[[np.ndarray, LookUp], Tensor]:
    """Return a function from contexts to their states. It is valid until the encoder's weights change."""
    if not is_compiled(encoder):
        return partial(_on_torch, encoder, start_mark)
    if isinstance(encoder, LongEncoder):
        return _LongStates(encoder, start_mark)
    states = _CompiledStates(encoder)
    return lambda contexts, look_up: states(look_up(contexts))


@torch.no_grad()
def _on_torch(encoder: Encoder, start_mark: int, contexts: np.ndarray, look_up: LookUp) -> Tensor:
    words, indices = encoder.read(contexts, start_mark)
    x = look_up(words)
    return encoder(x, keep_all, *(to_device(each, x.device) for each in indices))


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
        rows = scratch.take(*stored.shape)
        anchor = None if table.anchor is None else table.anchor.numpy()[tile]
        read_rows(
            rows, stored, None, stored.shape[1] - 1, self._log_decay, table.marker.numpy()[tile], anchor
        )
        return rows
