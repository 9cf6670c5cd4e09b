"""The exact softmax needs one exchange between shards, and has a hand-written backward pass.

The paper's logits are y = b + U a + W x. With z = (a, x, 1) and T this shard's (U, W, b), they are T z:

1. For each cache-sized tile of T: P = exp(T z - shift); add P's sum to s, and T'P to G.
2. Combine s, G and the target's row over the shards. The loss is log s + shift - T[target] z, and the
   gradient on z is G / s - T[target].
3. The gradient on a tile is P (z / s)', less z on the target's row.

That is three matrix products and one exponential over the logits, which are never normalised. The shift is
the highest logit so far. Examples run along the last dimension. The last entry of z needs no gradient, so s
takes its place in G. A penalty on (log s)^2 multiplies each 1 / s by 1 + 2 penalty log s.
"""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distlm.model.compiled import has_kernels
from distlm.model.compiled.forward import CompiledSums
from distlm.model.parameter import Gradients
from distlm.model.products import product
from distlm.model.softmax import OUTPUT_LAYERS
from distlm.model.softmax.layer import OutputLayer, Targets, Train
from distlm.model.softmax.tiling import tiling
from distlm.parallel.mesh import Axis
from distlm.parallel.ownership import positions_in


class _Tile(NamedTuple):
    block: slice
    shift: Tensor  # (B,)
    powers: Tensor | None  # (rows, B)  This is P, unless the scratch memory has no room to keep it.


@OUTPUT_LAYERS.register("exact")
class ExactSoftmax(OutputLayer):
    is_replayable = True

    def prepare(self, targets: Targets) -> Train:
        return partial(self._train, self._index(positions_in(self.table.rows, targets.rows)), targets.weight)

    def _train(
        self, positions: Tensor, weight: float, states: Tensor, gradients: Gradients
    ) -> tuple[Tensor, Tensor]:
        z, width = pad(states, (0, 1), value=1.0), states.shape[1] + 1  # (B, D)
        own_targets = self.table.read(positions.clamp(min=0)) * (positions >= 0)[:, None]

        sums, tiles = self._sweep(z, training=True)
        parts = self.axis.gather(torch.cat([own_targets.T, sums]))  # (shards, target + G + s + shift, B)
        target_rows, (sums, log_sum) = parts[:, :width].sum(0).T, _combined(parts[:, width:])
        grad_log_sum = self._grad_log_sum(log_sum) * weight
        grad_states = (sums[:-1] * (grad_log_sum / sums[-1])).T - target_rows[:, :-1] * weight  # (B, D - 1)

        for block, shift, powers in tiles:
            if powers is None:
                powers = self.product(self.table.read(block), z.T).sub_(shift).exp_()
            gradient = self.product(powers, z * (grad_log_sum * torch.exp(shift - log_sum))[:, None])
            nearest = positions.clamp(block.start, block.stop - 1)  # Other tiles' targets add zeros there.
            gradient.index_add_(0, nearest - block.start, z * (nearest == positions)[:, None], alpha=-weight)
            gradients.add_block(self.table, block, gradient)
        return log_sum - (target_rows * z).sum(1), grad_states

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
        blocks, kept = tiling(len(self.table.rows), z, self.config.scratch_mib)
        tiles = list[_Tile]()
        for block in blocks:
            rows = self.table.read(block)  # (rows, D)
            powers = (self.product if training else product)(rows, z.T)  # Only training uses bfloat16.
            before, shift = shift, torch.maximum(shift, powers.amax(0))
            sums *= torch.exp(before - shift)
            sums[-1] += powers.sub_(shift).exp_().sum(0)
            if training:
                self.product(rows.T[:-1], powers, onto=sums[:-1])
                tiles.append(_Tile(block, shift, powers if len(tiles) < kept else None))
        return torch.cat([sums, shift[None]]), tiles


def _combined(parts: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the shards' sums under their highest shift. Return those sums, and log s + shift."""
    shift = parts[:, -1].amax(0)
    sums = (parts[:, :-1] * torch.exp(parts[:, -1:] - shift)).sum(0)
    return sums, sums[-1].log() + shift
