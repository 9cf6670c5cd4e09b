"""Initial weights, which depend on the seed, the name and the row, and so not on the layout."""

import torch
from torch import Tensor

from distlm import randomness

_CHUNK_VALUES = 2**20


def uniform_rows(seed: int, name: str, rows: range, width: int, bound: float, dtype: torch.dtype) -> Tensor:
    """Rows of a table that is uniform on (-bound, bound): (len(rows), width)."""
    table = torch.empty(len(rows), width, dtype=dtype)
    chunk = max(1, _CHUNK_VALUES // width)
    for start in range(0, len(rows), chunk):
        draws = randomness.uniform((seed, "weights", name), rows[start : start + chunk], width)
        table[start : start + chunk] = torch.from_numpy((2 * draws - 1) * bound)
    return table
