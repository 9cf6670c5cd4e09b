"""What a step costs on a layout: the one model behind `distlm plan` and the default layout.

A step's computing time is a sum of five amounts of work, each at a price in `Speeds`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.model.network import hidden_weights, state_width
from distlm.parallel.layout import Layout
from distlm.softmax import LAYERS
from distlm.softmax.sampled import PROPOSAL_POWER
from distlm.softmax.tiling import CPU_SCRATCH_MIB
from distlm.softmax.tree import ClassOrder
from distlm.training.buckets import BUCKET_BYTES

IDLE_WORKER_BYTES = 460 * 2**20
_FLOAT = 4
_PASS = 60  # one pass over an activation costs about as much as this many weights of a product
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


class _Output(NamedTuple):
    """What a step asks of an output layer, over all its shards. The numbers are of rows."""

    dense: int
    """Multiplied by every example, and updated."""
    by_row: int = 0
    touched: float = 0.0
    """Of those, by a batch, on average."""
    each: float = 0.0
    """What each example's work on those equals, in rows of a product,"""
    repeated: float = 0.0
    """and the same for work that every shard repeats."""
    messages: tuple[int, int] = 1, 2
    """Collectives, and the states that an example puts into them."""


def _exact(config: TrainConfig, counts: np.ndarray) -> _Output:
    return _Output(len(counts))


def _sampled(config: TrainConfig, counts: np.ndarray) -> _Output:
    proposal = (counts + 1.0) ** PROPOSAL_POWER
    drawn = np.minimum(config.softmax.samples * proposal / proposal.sum(), 1)
    touched = 1 - np.exp(-counts / counts.sum() * config.train.batch_size) * (1 - drawn)
    return _Output(0, len(counts), float(touched.sum()), float(drawn.sum()), 2 * _PASS, (2, 1))


def _tree(config: TrainConfig, counts: np.ndarray) -> _Output:
    order = ClassOrder(len(counts))
    shares = order.by_class(counts / counts.sum())
    touched = -np.expm1(-shares * config.train.batch_size) @ order.sizes
    return _Output(len(shares), len(counts), float(touched), _PASS * float(shares @ order.sizes), 0, (2, 3))


_OUTPUTS = {"exact": _exact, "sampled": _sampled, "tree": _tree}


class Job:
    """A model, a softmax and a batch size, on words with the given training counts."""

    def __init__(self, config: TrainConfig, counts: np.ndarray) -> None:
        self.config, model = config, config.model
        self.most_shards = LAYERS[config.softmax.name].Order(len(counts)).most_shards
        self._output = _OUTPUTS[config.softmax.name](config, counts)
        self._inputs = (model.order - 1) * model.features
        self._width, self._hidden = state_width(model) + 1, hidden_weights(model)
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
        lower = examples * (self._hidden + _PASS * (self._inputs + self._width))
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
