"""What a step costs on a layout: the one model behind `distlm plan` and the default layout.

A step's computing time is a sum of five amounts of work, each at a price in `Speeds`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.network.encoders import encoder_size
from distlm.network.softmax import OUTPUT_LAYERS
from distlm.network.softmax.layer import PASS_COST
from distlm.network.softmax.tiling import CPU_SCRATCH_MIB
from distlm.parallel.layout import Hardware, Layout
from distlm.training.buckets import BUCKET_BYTES

IDLE_WORKER_BYTES = 460 * 2**20
_FLOAT = 4
_NGRAMS_A_WORD = 6  # distinct in a batch, for each distinct word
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
        self.config, model = config, config.model
        self.most_shards = OUTPUT_LAYERS[config.softmax.name].Order(len(counts)).most_shards
        self._output = OUTPUT_LAYERS[config.softmax.name].workload(config, counts)
        self._inputs = (model.order - 1) * model.features
        width, self._hidden = encoder_size(model)
        self._width = width + 1
        # The expected number of distinct words in a batch's contexts, and of the rows that they read.
        words = float(-np.expm1(-counts / counts.sum() * config.train.batch_size * (model.order - 1)).sum())
        spelling = model.subwords * min(_NGRAMS_A_WORD * words, model.buckets)
        self._context_rows = words + spelling
        self._feature_rows = (not model.tied) * len(counts) + model.subwords * model.buckets
        sharded = config.parallel.shard_features
        self._exchanged = [
            rows
            for rows, is_sharded in ((words, sharded or model.tied), (spelling, sharded))
            if rows and is_sharded
        ]

    def work(self, layout: Layout) -> Work:
        output, examples = self._output, self.config.train.batch_size / layout.data
        lower = examples * (self._hidden + PASS_COST * (self._inputs + self._width))
        recomputed = max(0, 1 - self._scratch_bytes / (self._logit_bytes(layout) or 1))
        multiplied = (output.dense * (1 + recomputed / 3) + output.each) / layout.vocab + output.repeated
        rows = self._context_rows * self.config.model.features + output.touched / layout.vocab * self._width
        return Work(
            1, lower, examples * multiplied * self._width, output.dense / layout.vocab * self._width, rows
        )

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
        rounds, states = self._output.messages
        numbers = self.config.train.batch_size / layout.data * (states * self._width + rounds - 1)
        numbers += sum(self._exchanged) * self.config.model.features
        return rounds + len(self._exchanged), numbers * _FLOAT

    def _data_traffic(self, layout: Layout) -> tuple[float, float]:
        output = self._output
        dense = (output.dense / layout.vocab * self._width + self._hidden) * _FLOAT
        features = self._context_rows * self.config.model.features / self._feature_shards(layout)
        by_row = (output.touched / layout.vocab * self._width + features) * _FLOAT
        return 2 + bool(output.by_row) + dense // BUCKET_BYTES, dense + by_row

    def memory_bytes(self, layout: Layout) -> float:
        model, copies = self.config.model, 3 if self.config.optimizer.name == "adamw" else 1
        features = self._feature_rows / self._feature_shards(layout) * (model.features * copies + 2)
        output = self._output.dense * self._width * (copies + (layout.data > 1 or model.tied))
        output += self._output.by_row * (self._width * copies + 2)
        logits = min(self._scratch_bytes, self._logit_bytes(layout))
        return IDLE_WORKER_BYTES + (features + output / layout.vocab) * _FLOAT + logits

    def _feature_shards(self, layout: Layout) -> int:
        return layout.vocab if self.config.parallel.shard_features else 1

    def _logit_bytes(self, layout: Layout) -> float:
        return self._output.dense / layout.vocab * self.config.train.batch_size / layout.data * _FLOAT

    @property
    def _scratch_bytes(self) -> float:
        return (self.config.softmax.scratch_mib or CPU_SCRATCH_MIB) * 2**20
