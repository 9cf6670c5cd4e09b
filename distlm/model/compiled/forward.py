"""Validation and scoring run the forward kernels of training on batches of any size.

An example's result depends neither on its batch nor on the number of threads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distlm.forks import shared_state
from distlm.kernels.elementwise import copy
from distlm.kernels.products import multiply, transpose
from distlm.kernels.scratch import LINE, Scratch, blocks, cut, padded, zeros
from distlm.kernels.tape import Tape
from distlm.kernels.update import read_rows
from distlm.model.compiled import forward_threads, sweep
from distlm.model.compiled.encoder import Activation, CompiledEncoder, is_compiled
from distlm.model.contexts import LONGEST_RUN
from distlm.model.devices import to_device
from distlm.model.encoders import Encoder
from distlm.model.encoders.far import FarEncoder
from distlm.model.features.ngrams import Ngrams, PackedNgrams
from distlm.model.ops import keep_all
from distlm.model.parameter import Parameter

LookUp = Callable[[np.ndarray], Tensor]
"""This maps rows of word ids to rows of their features, side by side."""

_MOST_EXAMPLES, _ENCODED_TOGETHER = 8 * LONGEST_RUN, 48
_PARTS, _MOST_TILES = 32, 4096


class _Recording(NamedTuple):
    tape: Tape
    inputs: Sequence[np.ndarray]
    outputs: np.ndarray


class _Replayed:
    """This maps rows to rows, by replaying a tape that is recorded once for each of a few batch sizes."""

    def __init__(self) -> None:
        self._recordings: dict[int, _Recording] = {}

    def _record(self, size: int, *widths: int) -> _Recording:
        raise NotImplementedError

    def _replay(
        self, inputs: np.ndarray, *more: np.ndarray, load: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> np.ndarray:
        """Each part of the inputs goes through `load`, just before the tape runs on it and on `more`."""
        results = []
        with shared_state:
            for start in range(0, max(len(inputs), 1), _MOST_EXAMPLES):
                part = inputs[start : start + _MOST_EXAMPLES]
                step = max(LINE, 2 ** (len(part).bit_length() - 2))
                size = max(-(-len(part) // step), 1) * step
                if size not in self._recordings:
                    self._recordings[size] = self._record(size, *(each.shape[1] for each in (inputs, *more)))
                recording = self._recordings[size]
                parts = load(part), *(each[start : start + _MOST_EXAMPLES] for each in more)
                for place, values in zip(recording.inputs, parts, strict=True):
                    place[: len(part)], place[len(part) :] = values, 0
                recording.tape.run(forward_threads.get() or torch.get_num_threads())
                results.append(recording.outputs[: len(part)].copy())
        return results[0] if len(results) == 1 else np.concatenate(results)


class _WindowStates(_Replayed):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self._encoder, self._width = CompiledEncoder(encoder).packed(), encoder.width

    def __call__(self, contexts: np.ndarray, look_up: LookUp, *ngrams: Tensor) -> Tensor:
        return torch.from_numpy(self._replay(look_up(contexts).numpy(), *map(Tensor.numpy, ngrams)))

    def _record(self, size: int, *widths: int) -> _Recording:
        tape, states = Tape(), padded(size, self._width)
        x, *ngrams = inputs = [padded(size, width) for width in widths]
        for block in blocks(size, _ENCODED_TOGETHER, 2):
            with tape.task():
                own = Activation(x[block])
                self._encoder.forward(states[block], own, Scratch(), ngrams=_rows(ngrams, block))
        return _Recording(tape, inputs, states)


class _RunStates(_Replayed):
    """The tape's inputs are the examples' places in their runs, whose words lie in one buffer."""

    def __init__(self, encoder: FarEncoder, start_mark: int) -> None:
        super().__init__()
        self._encoder, self._start_mark = CompiledEncoder(encoder).packed(), start_mark
        self._runs = encoder.runs
        self._words = zeros(_MOST_EXAMPLES * encoder.context, encoder.width)

    def __call__(self, contexts: np.ndarray, look_up: LookUp, *ngrams: Tensor) -> Tensor:
        words, places = self._runs(contexts, self._start_mark, slice(None, None, LONGEST_RUN))
        features = look_up(words[:, None]).numpy()

        def load(runs: np.ndarray) -> np.ndarray:
            first, end = (runs[0, 0], runs[-1, 1] + 1) if len(runs) else (0, 0)
            self._words[: end - first] = features[first:end]
            return np.hstack([runs[:, :2] - first, runs[:, 2:]])

        return torch.from_numpy(self._replay(places.T, *map(Tensor.numpy, ngrams), load=load))

    def _record(self, size: int, *widths: int) -> _Recording:
        tape, runs, states = Tape(), np.zeros((size, widths[0]), np.int64), padded(size, self._words.shape[1])
        ngrams = [padded(size, width) for width in widths[1:]]
        for start in range(0, size, LONGEST_RUN):
            block = slice(start, start + LONGEST_RUN)
            with tape.task():
                words, hashed = Activation(self._words), _rows(ngrams, block)
                self._encoder.forward(states[block], words, Scratch(), runs=runs[block].T, ngrams=hashed)
        return _Recording(tape, [runs, *ngrams], states)


def _rows(ngrams: Sequence[np.ndarray], block: slice) -> Activation | None:
    return Activation(ngrams[0][block]) if ngrams else None


def without_gradients(
    encoder: Encoder, start_mark: int, ngrams: Ngrams | PackedNgrams | None = None
) -> Callable[[np.ndarray, LookUp], Tensor]:
    """Return a function from contexts to their states. It is valid until the encoder's weights change."""
    encode: Callable[..., Tensor] = partial(_on_torch, encoder, start_mark)
    if is_compiled(encoder):
        encode = (
            _RunStates(encoder, start_mark) if isinstance(encoder, FarEncoder) else _WindowStates(encoder)
        )
    if ngrams is None:
        return encode
    return lambda contexts, look_up: encode(contexts, look_up, ngrams.of_contexts(contexts))


@torch.no_grad()
def _on_torch(
    encoder: Encoder, start_mark: int, contexts: np.ndarray, look_up: LookUp, ngrams: Tensor | None = None
) -> Tensor:
    words, indices = encoder.read(contexts, start_mark)
    x = look_up(words)
    return encoder.eval().states(x, keep_all, [to_device(each, x.device) for each in indices], ngrams)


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

    def _record(self, size: int, *widths: int) -> _Recording:
        tape, states, z = Tape(), padded(size, widths[0]), padded(widths[0] + 1, size)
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
        return _Recording(tape, [states], total.T)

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
