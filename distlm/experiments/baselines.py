"""The baselines are what a careful user would write in plain PyTorch, behind a worker's `train` method.

They train the same network on the same batches with fused AdamW, flush denormals as the trainer does, and
time their own chunk sizes to use the best.
"""

import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from distlm.config.schema import TrainConfig
from distlm.corpus.batches import Batches
from distlm.corpus.dataset import Dataset
from distlm.corpus.examples import Examples
from distlm.network.devices import denormals_flushed, to_device
from distlm.network.plain import PlainNetwork
from distlm.parallel.layout import share
from distlm.parallel.mesh import WorkerContext
from distlm.parallel.rendezvous import TIMEOUT, RendezvousStore
from distlm.training.schedule import adamw_rate
from distlm.training.worker import StepResults

_CHUNKS = (64, 128, 256, 512, 1024)
_TRIALS = 3


class _Loss(nn.Module):
    def __init__(self, config: TrainConfig, vocab_size: int) -> None:
        super().__init__()
        self.network, self._dropout = PlainNetwork(config.model, vocab_size), config.model.dropout
        self.chunk: int | None = None

    def forward(self, contexts: Tensor, targets: Tensor) -> Tensor:
        states = self.network.states(contexts, lambda name, values: functional.dropout(values, self._dropout))
        output = self.network.output
        if self.chunk is None:
            return functional.cross_entropy(output(states), targets, reduction="sum")
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=self.chunk)
        return functional.linear_cross_entropy(
            states, output.weight, targets, linear_bias=output.bias, reduction="sum", options=options
        )


class CrossEntropy:
    """Trains in one process with `F.cross_entropy`."""

    def __init__(self, context: WorkerContext, config: TrainConfig, data: Dataset) -> None:
        torch.set_num_threads(context.layout.threads)
        torch.manual_seed(config.seed)
        self._context, self._config, self._device = context, config, torch.device(config.device)
        self._batches = Batches(data.split("train", config.model.order), config.train.batch_size, config.seed)
        self._steps = 0
        self.loss = _Loss(config, data.vocab_size).to(self._device)
        self._call: Any = self.loss
        self._adapt()
        lower, output = self.loss.network.features, self.loss.network.output
        groups = [[*lower.parameters(), *self.loss.network.hidden.parameters()], list(output.parameters())]
        self._optimizer = torch.optim.AdamW(
            [{"params": each} for each in groups],
            config.optimizer.lr or adamw_rate(config.train.batch_size),
            fused=True,
        )

    def train(self, steps: range) -> StepResults:
        losses, seconds = [], []
        with denormals_flushed():
            for step in steps:
                start = time.perf_counter()
                self._optimizer.zero_grad()
                losses.append(self._backward(self._batches[step]))
                self._optimizer.step()
                seconds.append(time.perf_counter() - start)
        self._steps += len(steps)
        return StepResults([float(loss) for loss in losses], seconds)

    def traffic(self) -> tuple[int | None, float | None]:
        """Return the bytes and the seconds spent on collectives so far, or None where torch hides them."""
        return 0, 0.0

    def _adapt(self) -> None:
        """Turn the plain model into this baseline's."""

    def _scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _backward(self, batch: Examples) -> Tensor:
        layout = self._context.layout
        mine = batch.take(share(batch.size, layout.data, self._context.rank // layout.vocab))
        narrow = self._config.softmax.precision == "bfloat16"
        with self._scope():
            with torch.autocast(self._device.type, torch.bfloat16, enabled=narrow):
                loss = self._call(*(to_device(each, self._device) for each in mine))
            (loss * (layout.data / self._config.train.batch_size)).backward()
        return loss.detach()

    def _use_fastest_chunk(self, *others: None) -> None:
        examples = -(-self._config.train.batch_size // self._context.layout.data)
        seconds: dict[int | None, float] = {}
        for chunk in dict.fromkeys([*others, *(min(each, examples) for each in _CHUNKS)]):
            self.loss.chunk, trials = chunk, []
            for _ in range(_TRIALS):
                start = time.perf_counter()
                self.loss.zero_grad()
                float(self._backward(self._batches[1]))
                trials.append(time.perf_counter() - start)
            seconds[chunk] = min(trials)
        self.loss.chunk = min(seconds, key=seconds.__getitem__)
        self.loss.zero_grad()
        with suppress(OSError):  # the rejected sizes do not count towards peak memory
            Path("/proc/self/clear_refs").write_text("5")

    def _join(self) -> None:
        assert self._context.rendezvous is not None
        self._store = RendezvousStore(self._context.rendezvous, "baseline/")
        backend, size = "nccl" if self._device.type == "cuda" else "gloo", self._context.layout.workers
        dist.init_process_group(
            backend, store=self._store, rank=self._context.rank, world_size=size, timeout=TIMEOUT
        )


class Chunked(CrossEntropy):
    """Trains in one process with `F.linear_cross_entropy`, in chunks of examples."""

    def _adapt(self) -> None:
        self._use_fastest_chunk()


class Ddp(CrossEntropy):
    """Trains under `DistributedDataParallel`, with the faster of the two losses above."""

    def _adapt(self) -> None:
        self._join()
        self._use_fastest_chunk(None)
        self._call = nn.parallel.DistributedDataParallel(
            self.loss, gradient_as_bucket_view=True, static_graph=True
        )

    def traffic(self) -> tuple[int | None, float | None]:
        return self._steps * sum(each.nbytes for each in self.loss.parameters()), None


class LossParallel(CrossEntropy):
    """Splits the output layer by rows with `DTensor`, and trains under `loss_parallel`."""

    def _adapt(self) -> None:
        from torch.distributed.tensor import Shard, init_device_mesh, parallel  # slow to import

        self._join()
        mesh = init_device_mesh(self._device.type, (self._context.layout.workers,))
        style = parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
        parallel.parallelize_module(self.loss.network, mesh, {"output": style})
        self._scope = parallel.loss_parallel  # type: ignore[method-assign]

    def traffic(self) -> tuple[int | None, float | None]:
        return None, None


BASELINES = {"cross_entropy": CrossEntropy, "chunked": Chunked, "ddp": Ddp, "loss_parallel": LossParallel}
