"""Collectives through torch.distributed: gloo between nodes, and NCCL between GPUs."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from distlm.parallel.rendezvous import TIMEOUT, RendezvousStore

_BACKENDS = {"cpu": "ProcessGroupGloo", "cuda": "ProcessGroupNCCL"}


class NetworkLink:
    def __init__(self, store: RendezvousStore, rank: int, size: int, device: str) -> None:
        self._store = store  # the group keeps only the C++ half of it alive
        self._group: Any = getattr(dist, _BACKENDS[device])(store, rank, size, timeout=TIMEOUT)

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        return self._group.allreduce([tensor]).wait

    def gather(self, tensor: Tensor, stacked: Tensor) -> None:
        self._group.allgather([list(stacked)], [tensor]).wait()
