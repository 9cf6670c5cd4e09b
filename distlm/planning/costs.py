"""This is the one model of what a step costs on a layout, behind `distlm plan` and the default layout.

A worker's processor time is a sum of several amounts of work, each at a price in `Speeds`. Its threads share
a phase's work as far as the phase has tasks. An exchange takes a latency, and the time that the busiest link
or the sockets need for its bytes. The step waits for as much of that as it does not overlap with work.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.data.vocabulary import END
from distlm.kernels.scratch import LINE
from distlm.model.contexts import LONGEST_RUN
from distlm.model.features.ngrams import ROWS_AN_EXAMPLE
from distlm.model.network import Size
from distlm.model.softmax.exact import CPU_SCRATCH_MIB
from distlm.parallel.layout import Hardware, Layout
from distlm.parallel.mesh import SHORT_SUM_BYTES
from distlm.step.compiled.division import Division, fewest_rounds
from distlm.step.rules import is_matrix, muon_products, updaters_of
from distlm.step.step import BUCKET_BYTES

IDLE_WORKER_BYTES = 540 * 2**20
TYPICAL_GPU_TFLOPS = 300

_FLOAT, _INDEX = 4, 8
_INDEX_BYTES_A_WORD = 40  # Every worker has the counts, the proposal and a few such arrays whole.
_BYTES_A_SAMPLE = 32  # Every worker makes all of a step's draws, in several arrays, before it merges them.
_NGRAMS_A_WORD = 6  # A batch has about so many distinct spelling rows for each distinct word.
_PHRASES_FACTOR, _PHRASES_POWER = 2.2, 0.9  # The distinct n-gram rows of a batch follow Heaps' law.
_MUON_COPIES = 5  # Muon keeps a matrix's momentum, and needs room for its rounds.
_PASS_COST = 25  # The passes over one activation cost as much as this many weights of the products.
_GATHER_COST = 6  # A row that an example reads by itself costs as much as this many rows of a product.
_DEFERRAL_COST = 1.05  # Deferred products read their factors from memory again.
_SLOWEST_CORE = 1.04  # Cores wait for one another several times a step, and share the memory's bandwidth.
_BARRIER_SECONDS = 2e-5  # Each doubling of the threads adds this much to a round of examples.
_LATE_OVERLAP = 0.4  # Late rows travel during this share of a step, and so do their gradients.
_ROW_SUMS_OVERLAP = 0.01  # The matrices' gradients travel while those of the rows are summed.
_LAUNCH_SECONDS = 0.01  # A step that exchanges rows is no CUDA graph, so its operations are launched singly.
_SOCKET_LATENCY, _NETWORK_LATENCY = 3e-4, 5e-4


class Work(NamedTuple):
    """These are the amounts of work in one worker's step, or the seconds that one core needs for a unit."""

    step: float
    """This is 1. It stands for the part that one thread does while the others wait."""
    planned: float
    """This counts the row numbers that are read and sorted for the next step, by one thread meanwhile."""
    product: float
    """This is the examples times the weights that each is multiplied with."""
    update: float
    """This counts the weights that are updated densely."""
    rows: float
    """This counts the weights that are updated by row."""
    copied: float
    """This counts the numbers that are copied or added up on their way to the examples and back."""


@dataclass(frozen=True)
class Speeds:
    """The defaults are those of an x86 server core with AVX2. `distlm plan` measures its own `seconds`."""

    seconds: Work = Work(step=2e-4, planned=4e-8, product=7.2e-11, update=8e-10, rows=2e-9, copied=4e-10)
    byte_seconds: float = 8e-10
    """A worker's processor needs this long to send a byte and receive one."""
    message_seconds: float = 1.5e-4
    """It needs this long for each message to one other worker, as fitted to timings of eight workers."""

    @classmethod
    def typical(cls, device: str, slowness: float = 1.0) -> "Speeds":
        """A GPU's are assumed and not measured. It is taken to reach a quarter of its product's rate."""
        if device == "cpu":
            return cls(Work(*(slowness * price for price in cls().seconds)))
        product, weight = slowness * 6 / (TYPICAL_GPU_TFLOPS * 1e12 / 4), math.sqrt(slowness) * 5e-11
        return cls(Work(1e-3, 5e-8, product, weight, 2 * weight, weight / 5), 5e-11, 2e-5)


class Estimate(NamedTuple):
    compute_seconds: float
    exchange_seconds: float
    cpu_seconds: float
    """This is one worker's processor time, over all its threads and with that of its sockets."""
    sent_bytes: float
    memory_bytes: float
    """This is one worker's peak, including what an idle one holds."""

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.exchange_seconds


class _Table(NamedTuple):
    """This describes a table that is read by row, as one vocabulary shard sees it in a step."""

    rows: float
    width: int
    used: float
    """One data shard's examples use so many distinct rows."""
    touched: float
    """The whole batch uses so many."""
    shards: int = 1
    is_dense: bool = False


class _Collective(NamedTuple):
    members: int
    stride: int
    """Neighbouring members are this many ranks apart."""
    size: float
    """A worker puts in this many bytes."""
    wire: float
    """It sends this many bytes to the others, and receives as many."""
    messages: float
    rounds: float
    """It takes so many latencies, one after another."""
    overlap: float = 0.0
    """This share of the step's work goes on meanwhile."""
    is_ring: bool = False


class _Rows:
    """This predicts how many distinct rows a number of random examples use."""

    def __init__(self, sizes: np.ndarray, shares: np.ndarray, drawn: np.ndarray | float = 0.0) -> None:
        # Rows of nearly the same share are merged, which makes every later sum short.
        which = (-16 * np.log2(shares.clip(1e-18, 1))).astype(int)
        is_used = (merged := np.bincount(which, sizes)) > 0
        self._sizes = merged[is_used]
        self._shares, self._drawn = (
            np.bincount(which, sizes * each)[is_used] / self._sizes for each in (shares, drawn)
        )

    def distinct(self, examples: float, share_of_draws: float = 1.0) -> float:
        unused = np.exp(-self._shares * examples) * (1 - self._drawn).clip(0) ** share_of_draws
        return float((self._sizes * (1 - unused)).sum())


class Job:
    """A job is a model, a softmax and a batch size, on words with the given training counts."""

    def __init__(self, config: TrainConfig, counts: np.ndarray) -> None:
        self.config, self.vocab_size, model = config, len(counts), config.model
        self._size = size = Size(config, counts)
        self.layer, self._width = size.layer, size.width + 1
        self._output = output = size.output
        self._output_rows = _Rows(output.group_sizes, output.group_shares, output.group_draws)
        self._words = _Rows(np.ones(len(counts)), counts / counts.sum())
        # A context ends at the start of its record, and the examples of a span share most of theirs.
        goes_on = 1.0 if model.cross_records else 1 - counts[END] / counts.sum()
        length = (goes_on ** np.arange(model.order - 1)).sum()
        is_muon = config.optimizer.name == "muon"
        self._matrices = [shape for shape in size.encoder_shapes if is_muon and is_matrix(shape)]
        self._by_updater: dict[int, np.ndarray] = {}
        self._by_shards: dict[tuple[int, int], list[_Table]] = {}
        self._words_an_example = 1 + (length - 1) / config.train.span

    def work(self, layout: Layout) -> Work:
        layout, output = self.layer.training_layout(layout), self._output
        examples, tables = self.config.train.batch_size / layout.data, self._tables(layout)
        recomputed = max(0, 1 - self._scratch_bytes / (self._logit_bytes(layout) or 1))
        multiplied = output.multiplied / layout.vocab * (1 + recomputed / 3) + _GATHER_COST * output.gathered
        passes = _PASS_COST * (self._size.inputs + self._width)
        products = self._size.encoder_products + passes + multiplied * self._width
        products *= _DEFERRAL_COST if self._division(layout).defers else 1

        planned = examples * (1 + self._size.inputs / self.config.model.features + output.gathered)
        rows = 0.0
        copied = self._copies(layout)
        for table in tables:
            owners = 1 if table.is_dense else layout.data
            if owners > 1:
                planned += 2 * table.used
            copied += table.used * table.width * (2 if owners == 1 and not self.config.train.late_rows else 5)
            if not table.is_dense:
                # The owner with the most rows to update sets the pace. Its excess is that of a Poisson count.
                mean = table.touched / owners
                rows += (mean + math.sqrt(2 * mean * math.log(owners))) * table.width
        muon = sum(self._updaters(layout)[0]) / layout.data
        return Work(1, planned, examples * products + muon, self._dense_weights(layout), rows, copied)

    def estimate(self, layout: Layout, hardware: Hardware, speeds: Speeds) -> Estimate:
        seconds = Work(*np.multiply(self.work(layout), speeds.seconds).tolist())
        division = self._division(layout := self.layer.training_layout(layout))
        products, tasks, _ = self._updaters(layout)
        # The updater with the most to do sets the pace of that phase.
        muon = products * speeds.seconds.product
        of_examples = seconds.product - muon.sum() / layout.data
        if is_gpu := layout.device == "cuda":  # Its threads only plan, each a step of its own.
            compute = sum(seconds) - seconds.planned - seconds.product + of_examples + muon.max()
            launching = 0 if self._is_captured(layout) else _LAUNCH_SECONDS
            compute = max(compute, launching, seconds.planned / layout.threads)
        else:
            shared = of_examples / min(layout.threads, division.tasks if self.layer.is_sparse else math.inf)
            shared += (muon / np.clip(tasks, 1, layout.threads)).max()
            shared += (sum(seconds) - seconds.step - seconds.product) / layout.threads
            compute = seconds.step + shared * (_SLOWEST_CORE if layout.cores > 1 else 1)
            compute += _BARRIER_SECONDS * math.log2(layout.threads) * division.rounds

        on_node = hardware.workers_on_a_node(layout)
        exchange = sockets = sent = 0.0
        for call in self._collectives(layout):
            own = call.wire * speeds.byte_seconds + call.messages * speeds.message_seconds
            local = min(call.members, max(1, on_node // call.stride))
            link, latency = 0.0, _SOCKET_LATENCY
            if local < call.members:
                # A ring leaves a node once, however many of its members are there.
                leaving = 1 / local if call.is_ring else (call.members - local) / (call.members - 1)
                link = call.wire * leaving * on_node / (hardware.link_gbps * 1e9 / 8)
                latency = _NETWORK_LATENCY
            # Even an exchange that nothing waits for takes its share of the cores.
            waited = call.rounds * latency + max(link, own) - call.overlap * compute
            exchange += max(waited, own / layout.threads)
            sockets, sent = sockets + own, sent + call.size
        if not is_gpu:  # One thread plans, and hyperthreads share their core's time.
            crowded = (sum(seconds) + sockets) / hardware.physical_cores_of_a_worker(layout)
            compute = max(compute, seconds.planned - exchange, crowded - exchange)
        return Estimate(
            *map(float, (compute, exchange, sum(seconds) + sockets, sent, self.memory_bytes(layout)))
        )

    def node_bytes(self, layout: Layout, hardware: Hardware) -> float:
        """Return the memory that the workers take on the fullest node, or that one takes on its GPU."""
        workers = hardware.workers_on_a_node(layout) if layout.device == "cpu" else 1
        return self.memory_bytes(layout) * workers

    def memory_bytes(self, layout: Layout) -> float:
        layout, copies = self.layer.training_layout(layout), 3 if self.config.optimizer.name == "adamw" else 1
        numbers = self._dense_weights(layout) * (copies + (layout.data > 1)) + self._copies(layout)
        numbers += _MUON_COPIES * float(self._updaters(layout)[2].max())
        for table in self._tables(layout):
            buffers = table.shards + (5 if layout.data > 1 else 3 * self.config.train.late_rows)
            numbers += table.used * table.width * buffers
            numbers += 0 if table.is_dense else table.rows / layout.data * (table.width * copies + 2)
        outputs = sum(shape[0] for shape in self._size.encoder_shapes if len(shape) == 2)
        if layout.device == "cuda":
            kept = self._kept_on_a_gpu(outputs) * (2 if self._is_captured(layout) else 1)
        elif self.layer.is_sparse:
            kept, division = self._size.inputs + self._width, self._division(layout)
            in_hand = division.tasks * division.block * (2 if division.defers else 1)
            numbers += in_hand * (3 * self._size.inputs + 4 * outputs + self._output.multiplied)
        else:  # The exact softmax keeps every example's activations until its sums are complete.
            kept = 3 * self._size.inputs + 9 * self._width
        numbers += self.config.train.batch_size / layout.data * kept
        logits = min(self._scratch_bytes, self._logit_bytes(layout))
        draws = _BYTES_A_SAMPLE * self.config.softmax.samples * bool(np.any(self._output.group_draws))
        return IDLE_WORKER_BYTES + _INDEX_BYTES_A_WORD * self.vocab_size + numbers * _FLOAT + logits + draws

    def _kept_on_a_gpu(self, outputs: int) -> float:
        """Count an example's numbers in a step that is not fused. The factors fit torch's tensors."""
        model, run = self.config.model, min(self.config.train.span, LONGEST_RUN)
        contexts = model.sees_far * (model.order - 1), min(self.config.softmax.context_words, model.order - 1)
        in_tiles = sum((context + run) / run for context in contexts if context) * model.features
        drawn = self.layer.is_sparse * self._output.multiplied
        return 3 * self._size.inputs + 5 * self._width + 2 * outputs + 3 * drawn + 2.25 * in_tiles

    def _is_captured(self, layout: Layout) -> bool:
        """Such a GPU launches a step as one graph, whose memory it keeps while it takes any other step."""
        return layout.workers == 1 and not self.config.train.late_rows

    def _tables(self, layout: Layout) -> list[_Table]:
        if tables := self._by_shards.setdefault((layout.vocab, layout.data), []):
            return tables
        model, batch = self.config.model, self.config.train.batch_size
        sizes = batch / layout.data, batch
        words = [self._words.distinct(size * self._words_an_example) for size in sizes]
        block = min(self.config.softmax.block or batch, batch)
        outputs = [self._output_rows.distinct(size, max(size, block) / batch) for size in sizes]
        shards = layout.vocab if self.config.parallel.shard_features else 1

        def add(rows: int, width: int, distinct: list[float], shards: int, is_dense: bool = False) -> None:
            used, touched = (count / shards for count in distinct)
            tables.append(_Table(rows / shards, width, used, touched, shards, is_dense))

        if model.tied:  # The targets are mostly among the words of the contexts.
            both = list(map(max, words, outputs))
            add(self.vocab_size, self._width, both, layout.vocab, is_dense=not self.layer.is_sparse)
        else:
            add(self.vocab_size, model.features, words, shards)
            if self.layer.is_sparse:
                add(self.vocab_size, self._width, outputs, 1)
        if model.subwords:
            ngrams = [min(_NGRAMS_A_WORD * count, model.buckets) for count in words]
            add(model.buckets, model.features, ngrams, shards)
        if model.ngram_rows:
            mentions = (ROWS_AN_EXAMPLE * size for size in sizes)
            phrases = [
                min(count, _PHRASES_FACTOR * count**_PHRASES_POWER, model.ngram_rows) for count in mentions
            ]
            add(model.ngram_rows, model.hidden, phrases, shards)
        return tables

    def _collectives(self, layout: Layout) -> list[_Collective]:
        vocab, data, tables, found = layout.vocab, layout.data, self._tables(layout), []

        def add_sum(members: int, stride: int, size: float, parts: float, rounds: float) -> None:
            steps = 2 * (members - 1)
            wire = size * steps / members
            if members > 2 and size <= SHORT_SUM_BYTES:
                found.append(_Collective(members, stride, wire, wire, steps, min(rounds, 2)))
            else:
                messages = parts * 2 * steps
                found.append(_Collective(members, stride, size, wire, messages, rounds, is_ring=True))

        if vocab > 1:
            size, others = self.config.train.batch_size / data * (2 * self._width + 1) * _FLOAT, vocab - 1
            found.append(_Collective(vocab, 1, size, size * others, 2 * others, others, is_ring=True))
        for table in tables:
            if table.shards > 1:
                add_sum(vocab, 1, table.used * table.shards * table.width * _FLOAT, 1, 2 * (vocab - 1))
        if data > 1:
            remote, others = (data - 1) / data, data - 1

            def add_exchange(size: float, overlap: float = 0.0) -> None:
                found.append(_Collective(data, vocab, size, size, others, 1, overlap))

            if spread := [table for table in tables if not table.is_dense]:
                rows = remote * sum(table.used * table.width for table in spread) * _FLOAT
                indices = remote * sum(table.used for table in spread) * _INDEX / 2
                for _ in range(2):  # Row numbers follow their counts, and gradients follow their rows.
                    add_exchange(indices, 0.5)
                    add_exchange(rows, _LATE_OVERLAP * self.config.train.late_rows)
            if matrices := (owned := self._updaters(layout)[2] * _FLOAT).sum():
                # Gradients go by way of even shares to the updaters, and directions come back the same way.
                ends, even = owned.cumsum(), matrices / data * np.arange(len(owned) + 1)
                moved = owned - (np.minimum(ends, even[1:]) - np.maximum(ends - owned, even[:-1])).clip(0)
                for overlap in (_ROW_SUMS_OVERLAP, 0):
                    add_exchange(remote * matrices, overlap)
                    found.append(_Collective(data, vocab, moved.sum() / data, moved.max(), 1, 1))
            size = self._dense_weights(layout) * _FLOAT - matrices
            add_sum(data, vocab, size, 1 + size // (BUCKET_BYTES * layout.threads), others / 2)
        return found

    def _updaters(self, layout: Layout) -> np.ndarray:
        """Return the products, the tasks and the weights of each data shard that has matrices to update."""
        if (count := min(layout.data, len(self._matrices) or 1)) not in self._by_updater:
            found = self._by_updater[count] = np.zeros((3, count))
            for shape, updater in zip(self._matrices, updaters_of(self._matrices, count), strict=True):
                # A product of training is three multiplications.
                found[:, updater] += muon_products(shape) / 3, min(shape) / LINE, shape.numel()
        return self._by_updater[count]

    def _division(self, layout: Layout) -> Division:
        examples, weights = -(-self.config.train.batch_size // layout.data), self._size.encoder_weights
        rounds = fewest_rounds(self.config.train.late_rows, layout.data, self.layer.is_sparse)
        return Division.of(
            examples, layout.threads if layout.device == "cpu" else 1, weights + self._candidates, rounds
        )

    @property
    def _candidates(self) -> int:
        return self.layer.is_sparse * self._output.multiplied * self._width

    def _dense_weights(self, layout: Layout) -> float:
        return self._output.dense / layout.vocab * self._width + self._size.encoder_weights

    def _copies(self, layout: Layout) -> float:
        """Return the numbers in the copies of the gradients that the tasks of examples add to."""
        blocks = self.config.train.batch_size / layout.data // (self.config.softmax.block or math.inf)
        copies = self._division(layout).copies
        return (self._size.encoder_weights + self._candidates) * copies + blocks * self._candidates

    def _logit_bytes(self, layout: Layout) -> float:
        rows = 0 if self.layer.is_sparse else self._output.dense / layout.vocab
        return rows * self.config.train.batch_size / layout.data * _FLOAT

    @property
    def _scratch_bytes(self) -> float:
        return (self.config.softmax.scratch_mib or CPU_SCRATCH_MIB) * 2**20


def roughly(number: float) -> float:
    return float(f"{number:.2g}")
