"""The exact softmax, with one exchange between shards and a hand-written backward pass.

With z = (state, 1) and T this shard's rows:

1. For each cache-sized tile of T: P = exp(T z - shift); add P's sum to s, and T'P to G.
2. Combine s, G and the target's row over the shards. The loss is log s + shift - T[target] z, and the
   gradient on z is G / s - T[target].
3. The gradient on a tile is P (z / s)', less z on the target's row.

That is three matrix products and one exponential over the logits, which are never normalised. Logits and
shifts are in base 2, as `exp2` is much faster than `exp`. Examples run along the last dimension.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.config.schema import SoftmaxConfig
from distlm.model.parameter import Gradients, Parameter
from distlm.parallel.mesh import Axis
from distlm.softmax.layer import OutputLayer
from distlm.softmax.products import product

TILE_BYTES = 2**20
_LOG2_E = math.log2(math.e)
_SAFE_LOG2_SUM = 60  # within 2^±60, float32 loses no term that matters, and G does not overflow


class _Tile(NamedTuple):
    block: slice
    shift: Tensor | None  # (B,), or none for 0


class _Sums(NamedTuple):
    log2_sum: Tensor  # (B,)     log2 s + shift
    mean_row: Tensor  # (D, B)   G / s, or (0, B) when not training
    target_row: Tensor  # (D, B)
    tiles: list[_Tile]


class ExactSoftmax(OutputLayer):
    def __init__(self, config: SoftmaxConfig, table: Parameter, axis: Axis) -> None:
        super().__init__(config, table, axis)
        # P, by tile, from step 1 until step 3. Each is freed only when the next step replaces it, as
        # freeing them all at once hands the memory back to the system, to be faulted in again.
        self._kept: dict[int, Tensor] = {}

    def train(
        self, states: Tensor, targets: np.ndarray, weight: float, gradients: Gradients
    ) -> tuple[Tensor, Tensor]:
        """One collective, or two on a step whose logits need a shift."""
        z = pad(states, (0, 1), value=1.0)  # (B, D)
        z2 = (z * _LOG2_E).T  # (D, B)
        sums = self._sums(z2, targets, training=True)

        rows = targets - self.table.rows.start
        by_row = np.argsort(rows, kind="stable")
        edges = np.searchsorted(rows[by_row], [0, *(tile.block.stop for tile in sums.tiles)])
        hit_rows, hit_z = self._index(rows[by_row]), z.index_select(0, self._index(by_row))
        unshifted = z * (weight * torch.exp2(-sums.log2_sum))[:, None]
        for number, (block, shift) in enumerate(sums.tiles):
            p = self._kept.get(number)  # (rows, B)
            if p is None:
                logits = product(self.table.read(block), z2)
                p = (logits if shift is None else logits.sub_(shift)).exp2_()
            z_over_s = (
                unshifted if shift is None else z * (weight * torch.exp2(shift - sums.log2_sum))[:, None]
            )
            gradient = product(p, z_over_s)  # (rows, D)
            hits = slice(edges[number], edges[number + 1])
            if hits.start < hits.stop:
                gradient.index_add_(0, hit_rows[hits] - block.start, hit_z[hits], alpha=-weight)
            gradients.add_block(self.table, block, gradient)

        return _losses(sums, z2), (sums.mean_row - sums.target_row)[:-1].T * weight

    def log_probs(self, states: Tensor, targets: np.ndarray) -> Tensor:
        """One collective, or two where the logits need a shift."""
        z2 = (pad(states, (0, 1), value=1.0) * _LOG2_E).T
        return -_losses(self._sums(z2, targets, training=False), z2)

    def _sums(self, z2: Tensor, targets: np.ndarray, training: bool) -> _Sums:
        """Steps 1 and 2. Logits seldom need a shift, and without one the shards' parts simply add up."""
        width = len(z2)
        target_row = self._target_rows(targets)

        part, tiles = self._sweep(z2, training, shifted=False)
        total = self.axis.sum(torch.cat([part, target_row]))
        part, target_row = total[:-width], total[-width:]
        log2_sum = part[0].log2()
        if (log2_sum.abs() < _SAFE_LOG2_SUM).all():  # all shards see the same sums, so all go the same way
            return _Sums(log2_sum, part[1:] / part[0], target_row, tiles)

        part, tiles = self._sweep(z2, training, shifted=True)
        assert tiles[-1].shift is not None
        parts = self.axis.gather(torch.cat([tiles[-1].shift[None], part]))  # (shards, shift + s + G, B)
        shift = parts[:, 0].amax(0)
        part = (parts[:, 1:] * torch.exp2(parts[:, :1] - shift)).sum(0)
        return _Sums(part[0].log2() + shift, part[1:] / part[0], target_row, tiles)

    def _sweep(self, z2: Tensor, training: bool, shifted: bool) -> tuple[Tensor, list[_Tile]]:
        """Step 1: s and, in training, G as rows of one tensor. A tile's shift is the maximum logit so far."""
        width, examples = z2.shape
        tile_rows, kept_tiles = self._tiling(examples * z2.element_size())
        if training:
            self._kept = {number: p for number, p in self._kept.items() if number < kept_tiles}
        part = z2.new_zeros(1 + width * training, examples)
        s, g = part[0], part[1:]
        tiles: list[_Tile] = []
        shift: Tensor | None = None
        for number, start in enumerate(range(0, len(self.table.rows), tile_rows)):
            block = slice(start, min(start + tile_rows, len(self.table.rows)))
            rows = self.table.read(block)  # (rows, D)
            p = product(rows, z2)  # (rows, B)
            if shifted:
                highest = p.amax(0)
                if shift is not None:
                    highest = torch.maximum(shift, highest)
                    part *= torch.exp2(shift - highest)
                shift = highest
                p -= shift
            s += p.exp2_().sum(0)
            if training:
                g += product(rows.T, p)
                if number < kept_tiles:
                    self._kept[number] = p
            tiles.append(_Tile(block, shift))
        return part, tiles

    def _tiling(self, row_bytes: int) -> tuple[int, int]:
        """Rows in a tile, and how many tiles may be kept beside the two that are being worked on."""
        row_bytes, scratch = max(row_bytes, 1), int(self.config.scratch_mb * 2**20)
        most = max(1, min(max(TILE_BYTES // row_bytes, 256), 4096, scratch // (2 * row_bytes)))
        tiles = -(-len(self.table.rows) // most)
        tile_rows = -(-len(self.table.rows) // tiles)
        return tile_rows, scratch // (tile_rows * row_bytes) - 2

    def _target_rows(self, targets: np.ndarray) -> Tensor:
        """T[target] where this shard owns the target, and 0 elsewhere: (D, B)."""
        rows = targets - self.table.rows.start
        owned = np.flatnonzero((rows >= 0) & (rows < len(self.table.rows)))
        found = self.table.value.new_zeros(len(targets), self.table.value.shape[1])
        return found.index_copy_(0, self._index(owned), self.table.read(self._index(rows[owned]))).T

    def _index(self, positions: np.ndarray) -> Tensor:
        return torch.from_numpy(positions).to(self.table.value.device)


def _losses(sums: _Sums, z2: Tensor) -> Tensor:
    return (sums.log2_sum - (sums.target_row * z2).sum(0)) / _LOG2_E
