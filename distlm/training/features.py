"""The word features C: rows looked up for a batch, and their gradients handed back."""

import numpy as np
import torch
from torch import Tensor

from distlm.model.parameter import Gradients, Parameter


class Features:
    """Every worker holds the whole table, as in the paper."""

    def __init__(self, table: Parameter) -> None:
        self.table = table

    def look_up(self, contexts: np.ndarray) -> Tensor:
        """(examples, order - 1) -> x: (examples, (order - 1) * features)"""
        rows = self.table.read(torch.from_numpy(contexts.ravel()))
        return rows.view(len(contexts), contexts.shape[1] * rows.shape[1])

    def backward(self, contexts: np.ndarray, mine: range, gradient: Tensor, gradients: Gradients) -> None:
        """Hand back the gradient on x for the examples `mine` of the global batch's `contexts`."""
        touched, position = np.unique(contexts, return_inverse=True)
        own = torch.from_numpy(position.reshape(contexts.shape)[mine.start : mine.stop].ravel())
        width = self.table.value.shape[1]
        summed = gradient.new_zeros(len(touched), width).index_add_(0, own, gradient.reshape(-1, width))
        gradients.add_rows(self.table, torch.from_numpy(touched), summed)
