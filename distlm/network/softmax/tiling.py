"""The exact softmax cuts its rows into tiles that fit the cache and the cap on scratch memory."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from distlm.network.devices import to_device

CPU_SCRATCH_MIB = 512.0
SCORED_TOGETHER = 512
"""Outside training, tiles are cut for this many examples, so that a score does not depend on its batch."""

_CPU_TILE_BYTES = 2**20  # A tile's logits should fit a core's second-level cache.
_CPU_TILE_ROWS = 256, 4096  # Fewer rows make a poor matrix product, and more push T out of the cache.
_GPU_TILE_BYTES = 2**27  # A tile of this size hides the time that its kernels take to launch.
_GPU_SCRATCH_SHARE = 0.25


def tiling(rows: int, z: Tensor, scratch_mib: float | None, least_examples: int = 1) -> tuple[int, int]:
    """Return the rows in a tile, for z of shape (D, B), and how many tiles fit beside the two in use."""
    row_bytes = max(z.shape[1], least_examples) * z.element_size()
    if z.is_cuda:
        scratch = _GPU_SCRATCH_SHARE * torch.cuda.get_device_properties(z.device).total_memory
        most = _GPU_TILE_BYTES // row_bytes
    else:
        scratch = CPU_SCRATCH_MIB * 2**20
        most = min(max(_CPU_TILE_BYTES // row_bytes, _CPU_TILE_ROWS[0]), _CPU_TILE_ROWS[1])
    scratch_rows = int(scratch if scratch_mib is None else scratch_mib * 2**20) // row_bytes
    tiles = -(-rows // max(1, min(most, scratch_rows // 2)))
    tile_rows = -(-rows // tiles)
    return tile_rows, scratch_rows // tile_rows - 2


def targets_by_tile(rows: np.ndarray, z: Tensor, blocks: list[slice]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each block, yield the positions in it of the target `rows` that it holds, and their examples' z."""
    edges = [0, *(block.stop for block in blocks)]
    by_row = np.argsort(rows, kind="stable")
    ends = np.searchsorted(rows[by_row], edges)
    held, counts = by_row[ends[0] : ends[-1]], np.diff(ends).tolist()
    places = to_device(rows[held] % edges[1], z.device)
    return zip(places.split(counts), z.index_select(0, to_device(held, z.device)).split(counts), strict=True)
