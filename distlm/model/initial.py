"""Initial weights depend only on the seed, the name and the row, so that every layout starts alike."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distlm import randomness
from distlm.model.features.ngrams import NGRAMS
from distlm.model.parameter import ALL, ALL_BUT_LAST, NONE, Parameter
from distlm.parallel.ownership import Ownership

_CHUNK_VALUES = 2**20
_FEATURE_BOUND = 0.1


@dataclass
class SeededWeights:
    """This `WeightSource` draws the weights that training starts from."""

    seed: int
    device: str
    dtype: torch.dtype

    def table(
        self, name: str, ownership: Ownership, width: int, biases: np.ndarray | None = None
    ) -> Parameter:
        rows = ownership.rows
        if name == NGRAMS:  # NumPy's zeros take no time to make.
            zeros = torch.from_numpy(np.zeros((len(rows), width), np.float32))
            return Parameter(name, zeros.to(self.device, self.dtype), ownership, ALL)
        if biases is None:
            table = uniform_rows(self.seed, name, rows, width, _FEATURE_BOUND, self.dtype)
            return Parameter(name, table.to(self.device), ownership, ALL)
        table = uniform_rows(self.seed, name, rows, width + 1, width**-0.5, self.dtype)
        table[:, -1] = torch.from_numpy(biases)
        return Parameter(name, table.to(self.device), ownership, ALL_BUT_LAST)

    def adopt(self, name: str, weight: torch.nn.Parameter) -> Parameter:
        """Draw a matrix from the seed, unless it is all zeros, and zero a bias. Any other weight is kept."""
        value, whole = weight.data, Ownership.whole(len(weight))
        if value.ndim != 2:
            return Parameter(name, value.zero_() if name.endswith("bias") else value, whole, NONE)
        width = value.shape[1]
        drawn = uniform_rows(self.seed, name, whole.rows, width, width**-0.5, value.dtype)
        value.copy_(drawn.to(value.device) * value.any())
        return Parameter(name, value, whole, ALL)


def uniform_rows(seed: int, name: str, rows: range, width: int, bound: float, dtype: torch.dtype) -> Tensor:
    """Draw `rows` of a table that is uniform on (-bound, bound). The shape is (len(rows), width)."""
    table = torch.empty(len(rows), width, dtype=dtype)
    chunk = max(1, _CHUNK_VALUES // (width * rows.step))
    for start in range(0, len(rows), chunk):
        draws = randomness.uniform((seed, "weights", name), rows[start : start + chunk], width)
        table[start : start + chunk] = torch.from_numpy((2 * draws - 1) * bound)
    return table
