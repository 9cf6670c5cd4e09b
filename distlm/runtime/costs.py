"""What a step costs on a layout: the one model behind `distlm plan` and the default layout.

A step's computing time is a sum of five amounts of work, each at a price in `Speeds`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.model.network import state_width
from distlm.parallel.layout import Layout
from distlm.softmax.sampled import PROPOSAL_POWER
from distlm.softmax.tiling import CPU_SCRATCH_MB
from distlm.training.buckets import BUCKET_BYTES

IDLE_WORKER_BYTES = 460 * 2**20
_FLOAT = 4
_PASS = 60  # one pass over an activation costs about as much as this many weights of a product
_LOCKSTEP = 1.1  # workers wait at every step for the slowest, and share the memory's bandwidth
_COPIES = 5  # of a message in and out of buffers, beside reading each member's from another core
_ROUND_SECONDS, _NETWORK_ROUND_SECONDS = 2e-4, 1e-3


class Work(NamedTuple):
    """One worker's in one step; or the seconds that a unit of each takes on one core."""

    step: float
    lower: float
    """Examples times the weights and activations below the output layer."""
    product: float
    """Examples times output weights."""
    update: float
    """Weights updated densely."""
    rows: float
    """Weights updated by row."""


@dataclass(frozen=True)
class Speeds:
    """The defaults are of a recent x86 server core. `distlm plan` measures its own."""

    seconds: Work = Work(step=1.2e-3, lower=7e-11, product=5e-11, update=1.7e-9, rows=1.5e-8)
    thread_gain: float = 0.4
    """What each further thread adds to the speed of the output layer."""
    copy_bytes_per_second: float = 12e9


@dataclass(frozen=True)
class Hardware:
    nodes: int
    cores: int
    """On each node."""
    link_gbps: float = 10.0

    def seats(self, threads: int) -> int:
        """How many workers of that many threads it holds."""
        return self.nodes * (self.cores // threads)


class Estimate(NamedTuple):
    compute_seconds: float
    exchange_seconds: float
    sent_bytes: float
    memory_bytes: float
    """One worker's peak, with what an idle one holds."""

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.exchange_seconds


class Job:
    """A model, a softmax and a batch size, on words with the given training counts."""

    def __init__(self, config: TrainConfig, counts: np.ndarray) -> None:
        self.config, self.vocab_size = config, len(counts)
        model, batch = config.model, config.train.batch_size
        self._sampled = config.softmax.name == "sampled"
        self._inputs = (model.order - 1) * model.features
        self._width = state_width(model) + 1
        # The expected numbers of distinct rows that a batch touches.
        shares, proposal = counts / counts.sum(), (counts + 1.0) ** PROPOSAL_POWER
        drawn = np.minimum(config.softmax.samples * proposal / proposal.sum(), 1)
        self._context_rows = float(-np.expm1(-shares * batch * (model.order - 1)).sum())
        self._drawn_rows = float(drawn.sum())
        self._output_rows = float((1 - np.exp(-shares * batch) * (1 - drawn)).sum())

    def work(self, layout: Layout) -> Work:
        model, examples = self.config.model, self.config.train.batch_size / layout.data
        lower = examples * (self._inputs * model.hidden + _PASS * (self._inputs + self._width))
        rows = self._context_rows * model.features
        if self._sampled:
            product = examples * (self._drawn_rows / layout.vocab + 2 * _PASS) * self._width
            return Work(1, lower, product, 0, rows + self._output_rows / layout.vocab * self._width)
        weights = self.vocab_size / layout.vocab * self._width
        recomputed = max(0, 1 - self._scratch_bytes / self._logit_bytes(layout))
        return Work(1, lower, examples * weights * (1 + recomputed / 3), weights, rows)

    def estimate(self, layout: Layout, hardware: Hardware, speeds: Speeds) -> Estimate:
        seconds = Work(
            *(amount * price for amount, price in zip(self.work(layout), speeds.seconds, strict=True))
        )
        threaded = seconds.product + seconds.update
        compute = (
            sum(seconds) - threaded + threaded / (1 + speeds.thread_gain * math.log2(layout.threads) ** 1.5)
        )
        compute *= _LOCKSTEP if layout.workers > 1 else 1

        exchange = sent = 0.0
        for members, span, (rounds, size) in (
            (layout.vocab, layout.vocab * layout.threads, self._vocab_traffic(layout)),
            (layout.data, layout.cores, self._data_traffic(layout)),
        ):
            if members == 1:
                continue
            sent += size
            exchange += rounds * _ROUND_SECONDS
            if span <= hardware.cores:
                exchange += size * (_COPIES + 2 * members) / speeds.copy_bytes_per_second
            else:
                # A ring crosses a node's link once, and every ring with a member on the node shares it.
                on_node = max(1, hardware.cores // layout.threads)
                rings = min(on_node, layout.vocab) if span == layout.cores and members == layout.data else 1
                wire = 2 * (members - 1) / members * size * rings / (hardware.link_gbps * 1e9 / 8)
                exchange += wire + rounds * _NETWORK_ROUND_SECONDS * (1 + members / 8)
        return Estimate(compute, exchange, sent, self.memory_bytes(layout))

    def _vocab_traffic(self, layout: Layout) -> tuple[float, float]:
        """Collectives, and bytes."""
        examples, sharded = self.config.train.batch_size / layout.data, self.config.parallel.shard_features
        numbers = examples * (self._width + 1 if self._sampled else 2 * self._width)
        numbers += sharded * self._context_rows * self.config.model.features
        return 1 + self._sampled + sharded, numbers * _FLOAT

    def _data_traffic(self, layout: Layout) -> tuple[float, float]:
        model = self.config.model
        output = (self._output_rows if self._sampled else self.vocab_size) / layout.vocab * self._width
        features = self._context_rows * model.features / self._feature_shards(layout)
        size = (output + features + (self._inputs + 1) * model.hidden) * _FLOAT
        return 2 + (1 if self._sampled else size // BUCKET_BYTES), size

    def memory_bytes(self, layout: Layout) -> float:
        copies, rows = 3 if self.config.optimizer.name == "adamw" else 1, self.vocab_size / layout.vocab
        features = self.vocab_size / self._feature_shards(layout) * (self.config.model.features * copies + 2)
        dense = not self._sampled
        output = rows * (self._width * (copies + (dense and layout.data > 1)) + 2 * self._sampled)
        logits = min(self._scratch_bytes, self._logit_bytes(layout)) * dense
        return IDLE_WORKER_BYTES + (features + output) * _FLOAT + logits

    def _feature_shards(self, layout: Layout) -> int:
        return layout.vocab if self.config.parallel.shard_features else 1

    def _logit_bytes(self, layout: Layout) -> float:
        return self.vocab_size / layout.vocab * self.config.train.batch_size / layout.data * _FLOAT

    @property
    def _scratch_bytes(self) -> float:
        return (self.config.softmax.scratch_mb or CPU_SCRATCH_MB) * 2**20
