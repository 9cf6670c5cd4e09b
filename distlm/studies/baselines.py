"""The baselines are what a careful user would write in plain PyTorch, behind a worker's `train` method.

They train the same network on the same batches with fused AdamW, flush denormals as the trainer does, and
time their own chunk sizes to use the best.
"""

import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.adamw import adamw

from distlm.config.schema import ModelConfig, TrainConfig
from distlm.data.batches import Batches
from distlm.data.dataset import Dataset
from distlm.data.examples import Examples, reach_of
from distlm.model.devices import computing_in, denormals_flushed, to_device
from distlm.model.encoders import Encoder, new_encoder
from distlm.model.ops import Dropout, keep_all
from distlm.model.softmax import RowOrder
from distlm.model.softmax.sampled import Proposal
from distlm.parallel.layout import share
from distlm.parallel.mesh import TIMEOUT, RendezvousStore, WorkerContext
from distlm.step.schedule import adamw_rate
from distlm.training.worker import StepResults

_CHUNKS = (64, 128, 256, 512, 1024)
_TRIALS = 3


class PlainNetwork(nn.Module):
    """This is the paper's network: x is the context's features, a = tanh(d + H x), and y = b + U a + W x."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.features = nn.Embedding(vocab_size + 1, config.features)  # The last row is the start mark's.
        self.hidden = new_encoder(config)
        self.output = nn.Linear(self.hidden.width, vocab_size)  # Its weight is (U, W), and its bias is b.

    def states(self, contexts: Tensor, dropout: Dropout = keep_all) -> Tensor:
        """Map contexts, (examples, order - 1), to states, (examples, width)."""
        if type(self.hidden).read is Encoder.read:
            return self.hidden(self.features(contexts).flatten(1), dropout)
        words, arrays = self.hidden.read(contexts.cpu().numpy(), self.output.out_features)
        ids, *indices = (torch.from_numpy(each).to(contexts.device) for each in (words, *arrays))
        return self.hidden(self.features(ids).flatten(1), dropout, *indices)

    def forward(self, contexts: Tensor, dropout: Dropout = keep_all) -> Tensor:
        """Map contexts, (examples, order - 1), to logits, (examples, V)."""
        return self.output(self.states(contexts, dropout))


class _Loss(nn.Module):
    def __init__(self, config: TrainConfig, vocab_size: int) -> None:
        super().__init__()
        self.network, self._dropout = PlainNetwork(config.model, vocab_size), config.model.dropout
        self.chunk: int | None = None

    def drop(self, name: str, values: Tensor) -> Tensor:
        return functional.dropout(values, self._dropout)

    def forward(self, contexts: Tensor, targets: Tensor) -> Tensor:
        states = self.network.states(contexts, self.drop)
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
        split = data.split("train", reach_of(config.model))
        self._batches = Batches(split, config.train.batch_size, config.seed, span=config.train.span)
        self._steps = 0
        self.loss = _Loss(config, data.vocab_size).to(self._device)
        self._call: Any = self.loss
        self._adapt()
        lower, output = self.loss.network.features, self.loss.network.output
        groups = [[*lower.parameters(), *self.loss.network.hidden.parameters()], list(output.parameters())]
        self._rate = config.optimizer.lr or adamw_rate(config.train.batch_size)
        self._optimizer = torch.optim.AdamW([{"params": each} for each in groups], self._rate, fused=True)

    def train(self, steps: range) -> StepResults:
        losses, seconds = [], []
        with denormals_flushed():
            for step in steps:
                start = time.perf_counter()
                losses.append(self._step(step))
                seconds.append(time.perf_counter() - start)
        self._steps += len(steps)
        return StepResults([float(loss) for loss in losses], seconds)

    def traffic(self) -> tuple[int | None, float | None]:
        """Return the bytes and the seconds spent on collectives so far, or None where torch hides them."""
        return 0, 0.0

    def _step(self, step: int) -> Tensor:
        self._optimizer.zero_grad()
        loss = self._backward(self._batches[step])
        self._optimizer.step()
        return loss

    def _adapt(self) -> None:
        """Turn the plain model into this baseline's."""

    def _scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _backward(self, batch: Examples) -> Tensor:
        layout = self._context.layout
        mine = batch.take(share(batch.size, layout.data, self._context.rank // layout.vocab))
        with self._scope():
            with computing_in(self._config.softmax.precision, self._device):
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


class Sparse(CrossEntropy):
    """Trains in one process with distlm's own samples, and updates only the rows that a batch touches.

    It copies the distinct rows out and gives them to fused AdamW, which is faster than `SparseAdam`.
    """

    def __init__(self, context: WorkerContext, config: TrainConfig, data: Dataset) -> None:
        super().__init__(context, config, data)
        network, self._order = self.loss.network, RowOrder(data.vocab_size)
        self._proposal = Proposal(data.counts()[self._order.words_of(range(data.vocab_size))])
        tables = network.features.weight, torch.cat([network.output.weight, network.output.bias[:, None]], 1)
        self._tables = [[each.detach(), torch.zeros_like(each), torch.zeros_like(each)] for each in tables]

    def _step(self, step: int) -> Tensor:
        config, batch = self._config, self._batches[step]
        drawn, weights = self._proposal.draw((config.seed, step), config.softmax.samples)
        wanted = batch.contexts.ravel(), np.concatenate([drawn, self._order.rows_of(batch.targets)])
        found = [
            [to_device(each, self._device) for each in np.unique(ids, return_inverse=True)] for ids in wanted
        ]
        (_, contexts), (_, outputs) = found
        rows = [
            [each.index_select(0, index) for each in table]
            for table, (index, _) in zip(self._tables, found, strict=True)
        ]
        features, output = (values.requires_grad_() for values, *_ in rows)

        x = features.index_select(0, contexts).view(batch.size, -1)
        states = self.loss.network.hidden(x, self.loss.drop)
        candidates, targets = output.index_select(0, outputs).split([len(drawn), batch.size])
        biases = candidates[:, -1] + to_device(np.log(weights, dtype=np.float32), self._device)
        logits = functional.linear(states, candidates[:, :-1], biases)
        logits.masked_fill_(outputs[len(drawn) :, None] == outputs[: len(drawn)], -torch.inf)
        logits = torch.cat([((states * targets[:, :-1]).sum(1) + targets[:, -1])[:, None], logits], 1)
        loss = functional.cross_entropy(logits, outputs.new_zeros(batch.size), reduction="sum")

        self._optimizer.zero_grad()
        (loss / config.train.batch_size).backward()
        self._optimizer.step()  # The whole tables have no gradient, so this leaves them alone.
        with torch.no_grad():
            values, means, squares = map(list, zip(*rows, strict=True))
            steps = [torch.full((), step - 1.0, device=self._device) for _ in values]
            settings = self._optimizer.defaults
            adamw(
                values, [each.grad for each in values], means, squares, [], steps, fused=True, amsgrad=False,
                beta1=settings["betas"][0], beta2=settings["betas"][1], lr=self._rate, eps=settings["eps"],
                weight_decay=settings["weight_decay"], maximize=False,
            )  # fmt: skip
            for table, own, (index, _) in zip(self._tables, rows, found, strict=True):
                for whole, part in zip(table, own, strict=True):
                    whole.index_copy_(0, index, part)
        return loss.detach()


BASELINES = {
    "cross_entropy": CrossEntropy,
    "chunked": Chunked,
    "ddp": Ddp,
    "loss_parallel": LossParallel,
    "sparse": Sparse,
}
