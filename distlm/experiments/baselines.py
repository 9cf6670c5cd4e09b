"""What a careful user would write in plain PyTorch, as workers that take the trainer's `train` call.

They train the same network on the same batches with fused AdamW, and flush denormals as the trainer does.
"""

import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from distlm.config.schema import TrainConfig
from distlm.corpus.batches import Batches
from distlm.corpus.dataset import Dataset
from distlm.model.network import Network
from distlm.parallel.board import TIMEOUT, BoardStore
from distlm.parallel.layout import share
from distlm.parallel.mesh import Seat
from distlm.storage import Folder
from distlm.training.worker import Stretch


class _Loss(nn.Module):
    def __init__(self, network: Network, chunk: int | None) -> None:
        super().__init__()
        self.network, self._chunk = network, chunk

    def forward(self, contexts: Tensor, targets: Tensor) -> Tensor:
        if self._chunk is None:
            return functional.cross_entropy(self.network(contexts), targets)
        output, options = self.network.output, nn.LinearCrossEntropyOptions(batch_chunk_size=self._chunk)
        states = self.network.states(contexts)
        return functional.linear_cross_entropy(
            states, output.weight, targets, linear_bias=output.bias, options=options
        )


class Ddp:
    def __init__(self, seat: Seat, config: TrainConfig, data: Folder, chunk: int | None) -> None:
        assert seat.board is not None
        torch.set_num_threads(seat.layout.threads)
        torch.set_flush_denormal(True)
        self._seat, self._store, dataset = seat, BoardStore(seat.board, "baseline/"), Dataset(data)
        dist.init_process_group(
            "gloo", store=self._store, rank=seat.rank, world_size=seat.layout.workers, timeout=TIMEOUT
        )
        self._batches = Batches(
            dataset.split("train", config.model.order), config.train.batch_size, config.seed
        )
        loss = _Loss(Network(config.model, dataset.vocab_size), chunk)
        self._loss: Any = nn.parallel.DistributedDataParallel(
            loss, gradient_as_bucket_view=True, static_graph=True
        )
        self._optimizer = torch.optim.AdamW(loss.parameters(), config.optimizer.lr, fused=True)

    def train(self, steps: range) -> Stretch:
        losses, seconds = [], []
        for step in steps:
            start, batch = time.perf_counter(), self._batches[step]
            contexts, targets = batch.take(share(batch.size, self._seat.layout.workers, self._seat.rank))
            self._optimizer.zero_grad()
            loss = self._loss(torch.from_numpy(contexts), torch.from_numpy(targets))
            loss.backward()
            self._optimizer.step()
            losses.append(loss.item() * len(targets))
            seconds.append(time.perf_counter() - start)
        return Stretch(losses, seconds)
