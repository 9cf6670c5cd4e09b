"""On the torch path, the exact softmax cuts its rows into tiles that fit the cap on scratch memory."""

import torch
from torch import Tensor

CPU_SCRATCH_MIB = 512.0

_CPU_TILE_BYTES = 2**21
_GPU_TILE_BYTES = 2**27  # A tile of this size hides the time that its kernels take to launch.
_GPU_SCRATCH_SHARE = 0.25


def tiling(rows: int, z: Tensor, scratch_mib: float | None) -> tuple[list[slice], int]:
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
