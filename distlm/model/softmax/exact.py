"""The exact softmax needs one exchange between shards, and has a hand-written backward pass.

The paper's logits are y = b + U a + W x. With z = (a, x, 1) and T this shard's (U, W, b), they are T z:

1. For each cache-sized tile of T: P = exp(T z - shift); add P's sum to s, and T'P to G.
2. Combine s, G and the target's row over the shards. The loss is log s + shift - T[target] z, and the
   gradient on z is G / s - T[target].
3. The gradient on a tile is P (z / s)', less z on the target's row.

That is three matrix products and one exponential over the logits, which are never normalised. The shift is
the highest logit so far. Examples run along the last dimension. The last entry of z needs no gradient, so s
takes its place in G.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.model.compiled import has_kernels
from distlm.model.compiled.forward import CompiledSums
from distlm.model.devices import product
from distlm.model.softmax import OUTPUT_LAYERS, Losses, OutputLayer, Terms
from distlm.parallel.mesh import Axis
from distlm.parallel.ownership import positions_in
from distlm.randomness import Key

CPU_SCRATCH_MIB = 512.0

_CPU_TILE_BYTES = 2**21
_GPU_TILE_BYTES = 2**27  # A tile of this size hides the time that its kernels take to launch.
_GPU_SCRATCH_SHARE = 0.25


class _Tile(NamedTuple):
    block: slice
    shift: Tensor  # (B,)
    powers: Tensor | None  # (rows, B)  This is P, unless the scratch memory has no room to keep it.


@OUTPUT_LAYERS.register("exact")
class ExactSoftmax(OutputLayer):
    def plan(self, targets: np.ndarray, contexts: np.ndarray, key: Key, first: int) -> Terms:
        return Terms([], [positions_in(self.table.rows, targets)])

    def losses(self, states: Tensor, tables: Sequence[Tensor], *terms: Tensor) -> Losses:
        (positions,), width = terms, states.shape[1] + 1
        z = pad(states, (0, 1), value=1.0)  # (B, D)
        own_targets = self.table.read(positions.clamp(min=0)) * (positions >= 0)[:, None]
        sums, tiles = self._sweep(z.detach(), training=True)
        parts = self.axis.gather(torch.cat([own_targets.T, sums]))  # (shards, target + G + s + shift, B)
        target_rows, (sums, log_sums) = parts[:, :width].sum(0).T, _combined(parts[:, width:])
        in_tiles = partial(self._gradient, tiles, z.detach(), log_sums, positions)
        # The added term is zero, and tells autograd that the gradient of log s on the states is G / s.
        log_sums = log_sums + ((states - states.detach()) * (sums[:-1] / sums[-1]).T).sum(1)
        return Losses(log_sums - (target_rows * z).sum(1), log_sums, in_tiles)

    def _gradient(
        self,
        tiles: list[_Tile],
        z: Tensor,
        log_sums: Tensor,
        positions: Tensor,
        grad_log_sums: Tensor,
        weight: float,
    ) -> Iterator[tuple[slice, Tensor]]:
        """Run step 3. A tile's rows may be updated as soon as it has been yielded."""
        while tiles:
            block, shift, powers = tiles.pop(0)
            if powers is None:
                powers = product(self.table.read(block), z.T).sub_(shift).exp_()
            gradient = product(powers, z * (grad_log_sums * torch.exp(shift - log_sums))[:, None])
            places = (positions - block.start) % len(gradient)  # Other tiles' targets add zeros somewhere.
            is_here = places + block.start == positions
            yield block, gradient.index_add_(0, places, z * is_here[:, None], alpha=-weight)

    def log_normalisers(self, states: Tensor) -> Tensor:
        return self._log_sums(states, self.axis)

    def _log_sums(self, states: Tensor, axis: Axis) -> Tensor:
        """Run steps 1 and 2 without G, over the rows of the workers on `axis`."""
        if has_kernels(states):
            sums = self._compiled_sums(states)
        else:
            sums, _ = self._sweep(pad(states, (0, 1), value=1.0), training=False)
        return _combined(axis.gather(sums))[1]

    @cached_property
    def _compiled_sums(self) -> CompiledSums:
        return CompiledSums(self.table)

    def _sweep(self, z: Tensor, training: bool) -> tuple[Tensor, list[_Tile]]:
        """Run step 1, and return the rows G, s and shift in one matrix. Only training has G."""
        sums, shift = z.new_zeros(z.shape[1] if training else 1, len(z)), z.new_full([len(z)], -torch.inf)
        blocks, kept = _tiling(len(self.table.rows), z, self.config.scratch_mib)
        tiles = list[_Tile]()
        for block in blocks:
            rows = self.table.read(block)  # (rows, D)
            powers = product(rows, z.T)
            before, shift = shift, torch.maximum(shift, powers.amax(0))
            sums *= torch.exp(before - shift)
            sums[-1] += powers.sub_(shift).exp_().sum(0)
            if training:
                sums[:-1] += product(rows.T[:-1], powers)
                tiles.append(_Tile(block, shift, powers if len(tiles) < kept else None))
        return torch.cat([sums, shift[None]]), tiles


def _tiling(rows: int, z: Tensor, scratch_mib: float | None) -> tuple[list[slice], int]:
    """Return the tiles for z of shape (B, D), and how many of them can be kept beside the two in use."""
    row_bytes = max(len(z), 1) * z.element_size()
    if z.is_cuda:
        scratch = _GPU_SCRATCH_SHARE * torch.cuda.get_device_properties(z.device).total_memory
        most = _GPU_TILE_BYTES // row_bytes
    else:
        scratch, most = CPU_SCRATCH_MIB * 2**20, max(_CPU_TILE_BYTES // row_bytes, 256)
    scratch_rows = int(scratch if scratch_mib is None else scratch_mib * 2**20) // row_bytes
    size = max(1, min(most, scratch_rows // 2))
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)], scratch_rows // size - 2


def _combined(parts: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the shards' sums under their highest shift. Return those sums, and log s + shift."""
    shift = parts[:, -1].amax(0)
    sums = (parts[:, :-1] * torch.exp(parts[:, -1:] - shift)).sum(0)
    return sums, sums[-1].log() + shift
