"""Collectives between nodes, through gloo."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from distlm.parallel.board import TIMEOUT, BoardStore


class NetworkLink:
    def __init__(self, store: BoardStore, rank: int, size: int) -> None:
        self._store = store  # the group keeps only the C++ half of it alive
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, TIMEOUT)

    def sum(self, tensor: Tensor) -> None:
        self._group.allreduce([tensor]).wait()

    def gather(self, tensor: Tensor, stacked: Tensor) -> None:
        self._group.allgather([list(stacked)], [tensor]).wait()
