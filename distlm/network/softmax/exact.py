"""The exact softmax needs one exchange between shards, and has a hand-written backward pass.

The paper's logits are y = b + U a + W x. With z = (a, x, 1) and T this shard's (U, W, b), they are T z:

1. For each cache-sized tile of T: P = exp(T z - shift); add P's sum to s, and T'P to G.
2. Combine s, G and the target's row over the shards. The loss is log s + shift - T[target] z, and the
   gradient on z is G / s - T[target].
3. The gradient on a tile is P (z / s)', less z on the target's row.

That is three matrix products and one exponential over the logits, which are never normalised. Examples
run along the last dimension. The last entry of z needs no gradient, so s takes its place in G. A penalty
on (log s)^2 multiplies each 1 / s by 1 + 2 penalty log s.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.config.schema import SoftmaxConfig
from distlm.network.parameter import Gradients, Parameter
from distlm.network.products import product
from distlm.network.softmax import OUTPUT_LAYERS
from distlm.network.softmax.layer import LOG2_E, OutputLayer, Targets
from distlm.network.softmax.tiling import SCORED_TOGETHER, targets_by_tile, tiling
from distlm.parallel.mesh import Axis

_SAFE_LOG2_SUM = 60  # Within 2^±60, float32 loses no term that matters, and G does not overflow.


class _Tile(NamedTuple):
    block: slice
    shift: Tensor | None  # The shape is (B,), and None stands for 0.


class _Sums(NamedTuple):
    log2_sum: Tensor  # (B,)         log2 s + shift
    mean_row: Tensor  # (D - 1, B)   G / s, in training
    target_row: Tensor  # (D, B)
    tiles: list[_Tile]


@OUTPUT_LAYERS.register("exact")
class ExactSoftmax(OutputLayer):
    def __init__(self, config: SoftmaxConfig, table: Parameter, axis: Axis, counts: np.ndarray) -> None:
        super().__init__(config, table, axis, counts)
        # Each tile's P is kept from step 1 until step 3. It is freed only when the next batch replaces it,
        # because freeing them all at once returns the memory to the system, to be faulted in again.
        self._kept: dict[int, Tensor] = {}

    def train(self, states: Tensor, targets: Targets, gradients: Gradients) -> tuple[Tensor, Tensor]:
        """Run steps 1 to 3, with one collective, or two if the logits turn out to need a shift."""
        z, rows, weight = pad(states, (0, 1), value=1.0), targets.rows[targets.mine], targets.weight
        z2 = (z * LOG2_E).T.contiguous()  # (D, B)

        log2_sum, mean_row, target_row, tiles = self._sums(z2, self._target_rows(rows).T, training=True)
        grad_log_s = self._grad_log_sum(log2_sum)
        losses = (log2_sum - (target_row * z2).sum(0)) / LOG2_E  # (B,)
        grad_states = (mean_row * grad_log_s - target_row[:-1]).T * weight  # (B, D - 1)

        z_over_s = z * (weight * grad_log_s * torch.exp2(-log2_sum))[:, None]  # (B, D)
        hits = targets_by_tile(rows - self.table.rows.start, z, [tile.block for tile in tiles])
        for number, ((block, shift), (hit_rows, hit_z)) in enumerate(zip(tiles, hits, strict=True)):
            if (p := self._kept.get(number)) is None:  # (rows, B)
                logits = self.product(self.table.read(block), z2)
                p = (logits if shift is None else logits.sub_(shift)).exp2_()
            if shift is not None:
                z_over_s = z * (weight * grad_log_s * torch.exp2(shift - log2_sum))[:, None]
            gradient = self.product(p, z_over_s).index_add_(0, hit_rows, hit_z, alpha=-weight)  # (rows, D)
            gradients.add_block(self.table, block, gradient)
        return losses, grad_states

    def log_normalisers(self, states: Tensor) -> Tensor:
        """Run steps 1 and 2 without G, with one collective, or two if the logits need a shift."""
        z2 = (pad(states, (0, 1), value=1.0) * LOG2_E).T.contiguous()
        return self._sums(z2, z2[:0], training=False).log2_sum / LOG2_E

    def _sums(self, z2: Tensor, target_row: Tensor, training: bool) -> _Sums:
        """Compute this shard's sums and combine them with the other shards' (steps 1 and 2)."""
        width = len(target_row)

        # Logits seldom need a shift, and without one the shards' parts simply add up. All shards see the
        # same sums, so all take the same branch. The test would stall a GPU, so a GPU always shifts.
        if z2.is_cpu:
            part, tiles = self._sweep(z2, training, shifted=False)
            total = self.axis.sum(torch.cat([target_row, part]))  # (target's row + G + s, B)
            log2_sum = total[-1].log2()
            if (log2_sum.abs() < _SAFE_LOG2_SUM).all():
                return _Sums(log2_sum, total[width:-1] / total[-1], total[:width], tiles)

        part, tiles = self._sweep(z2, training, shifted=True)
        assert tiles[-1].shift is not None
        parts = self.axis.gather(torch.cat([target_row, part, tiles[-1].shift[None]]))  # (shards, ..., B)
        shift = parts[:, -1].amax(0)
        part = (parts[:, width:-1] * torch.exp2(parts[:, -1:] - shift)).sum(0)
        return _Sums(part[-1].log2() + shift, part[:-1] / part[-1], parts[:, :width].sum(0), tiles)

    def _sweep(self, z2: Tensor, training: bool, shifted: bool) -> tuple[Tensor, list[_Tile]]:
        """Return s below G, or s alone outside training (step 1). A shift is the highest logit so far."""
        least = 1 if training else SCORED_TOGETHER
        tile_rows, kept_tiles = tiling(len(self.table.rows), z2, self.config.scratch_mib, least)
        if training:
            self._kept = {number: p for number, p in self._kept.items() if number < kept_tiles}
        part = z2.new_zeros(len(z2) if training else 1, z2.shape[1])
        g, s, tiles = part[:-1], part[-1], list[_Tile]()
        shift: Tensor | None = None
        for number, start in enumerate(range(0, len(self.table.rows), tile_rows)):
            block = slice(start, min(start + tile_rows, len(self.table.rows)))
            rows = self.table.read(block)  # (rows, D)
            p = (self.product if training else product)(rows, z2)  # (rows, B). Only training uses bfloat16.
            if shifted:
                highest = p.amax(0)
                if shift is not None:
                    highest = torch.maximum(shift, highest)
                    part *= torch.exp2(shift - highest)
                shift = highest
                p -= shift
            s += p.exp2_().sum(0)
            if training:
                self.product(rows.T[:-1], p, onto=g)
                if number < kept_tiles:
                    self._kept[number] = p
            tiles.append(_Tile(block, shift))
        return part, tiles
