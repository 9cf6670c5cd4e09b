"""`distlm plan` predicts speed and memory for a data set, a model and a cluster, and recommends settings.

It first calibrates the cost model: a few seconds of real steps measure this machine's prices.
"""

import time
from dataclasses import dataclass, replace
from statistics import mean, median

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from distlm.config.schema import PlanConfig, TrainConfig, with_values
from distlm.data.batches import steps_per_epoch
from distlm.data.examples import Examples
from distlm.errors import UserError
from distlm.model.devices import product_rate
from distlm.model.network import Size
from distlm.parallel.layout import Hardware, Layout
from distlm.parallel.mesh import Mesh
from distlm.planning.costs import TYPICAL_GPU_TFLOPS, Job, Speeds, Work
from distlm.planning.layouts import candidates, fastest
from distlm.planning.recipe import tokens_seen
from distlm.step.schedule import Rate, adamw_rate, epochs_of
from distlm.step.shard import Shard
from distlm.step.step import step_for
from distlm.tables import Column, Row

# These limits are for settings that recipe=auto has not chosen. The paper's network, with AdamW and samples
# that the whole batch shares, lost 3% at the largest size in 3,000 steps, and 7% at twice that size.
_BATCH_SIZES = (256, 512, 1024, 2048, 4096, 8192, 16384)
_FEWEST_EPOCH_STEPS, _FEWEST_STEPS = 500, 3000
_MOST_EXAMPLES_A_SAMPLE = 16
_LARGER_BATCH_GAIN, _SAMPLING_GAIN = 1.15, 2.0
_CHECKED_CORES = 2
_SHOWN_LAYOUTS = 5

_MOST_WEIGHTS, _PROBED_EXAMPLES_A_CORE = 4_000_000, 2048
_ROUNDS, _TURN_SECONDS, _ENOUGH_SECONDS = 5, 0.1, 1.0
_LARGEST_PROBE = {"features": 256, "hidden": 256, "layers": 2}  # More of the same work has the same price.
# Each probe has a softmax, a share of the largest vocabulary that is tried, and a batch size.
_PROBES = (
    ("exact", 1 / 64, 32),
    ("exact", 1 / 64, 1024),
    ("exact", 1, 32),
    ("exact", 1 / 4, 256),
    ("sampled", 1, 128),
    ("sampled", 1, 4096),
)
_PRIOR_WEIGHT = 0.05

COLUMNS = [
    Column("softmax", "softmax"),
    Column("batch_size", "batch", ",d"),
    Column("layout", "layout"),
    Column("tokens_per_second", "tokens/s", ",.0f"),
    Column("hours", "hours", ",.3g"),
    Column("waiting_share", "exchange", ".0%"),
    Column("sent_bytes", "bytes/step", ",.0f"),
    Column("worker_mib", "MiB/worker", ",.0f"),
    Column("note", "note"),
]


@dataclass
class Planner:
    config: PlanConfig
    counts: np.ndarray
    hardware: Hardware
    speeds: Speeds

    def plan(self, only_layout: bool = False) -> tuple[list[Row], Row]:
        """Return predictions for the given settings on their best layouts, and the recommended settings."""
        given = Job(self.config, self.counts)
        layouts = candidates(given, self.hardware)
        if layouts[0].workers > self.hardware.slots(layouts[0].threads):
            raise UserError(
                f"parallel.* needs {layouts[0].cores} cores; raise cluster.nodes or cluster.cores"
                if self.config.device == "cpu"
                else "parallel.* needs more GPUs or cores; raise cluster.nodes, cluster.gpus or cluster.cores"
            )
        rows = sorted(
            (self._row(given, layout) for layout in layouts),
            key=lambda row: (not row["fits"], -row["tokens_per_second"]),
        )
        alone = [row for row in rows if row["workers"] == 1][:1]
        shown = rows[:_SHOWN_LAYOUTS]
        shown += [row for row in alone if row not in shown]

        if only_layout:
            best = self._best_layout(self.config.softmax.name, self.config.train.batch_size)
        else:
            best = self._best_softmax()
        if not best:
            memory = "cluster.memory_gib" if self.config.device == "cpu" else "cluster.gpu_gib"
            where = f"with cluster.nodes={self.hardware.nodes}"
            raise UserError(f"the model fits no layout {where}; raise cluster.nodes or {memory}")
        return shown, best

    def _best_softmax(self) -> Row | None:
        """Choose the exact softmax, unless sampling is much faster."""
        if self.config.softmax.name == "tree":  # a different model, so no other softmax can replace it
            return self._best_batch("tree")
        exact, sampled = self._best_batch("exact"), self._best_batch("sampled")
        if exact and sampled and sampled["tokens_per_second"] < _SAMPLING_GAIN * exact["tokens_per_second"]:
            return exact
        return sampled or exact

    def _best_batch(self, softmax: str) -> Row | None:
        """Choose a batch size, and take a larger one only if it is clearly faster."""
        tokens, best = int(self.counts.sum()), None
        for size in _BATCH_SIZES:
            steps = steps_per_epoch(tokens, size)
            all_steps = steps * epochs_of(self.config, tokens)
            if best and (steps < _FEWEST_EPOCH_STEPS or all_steps < _FEWEST_STEPS):
                break
            row = self._best_layout(softmax, size)
            to_beat = _LARGER_BATCH_GAIN * best["tokens_per_second"] if best else 0
            if row and row["tokens_per_second"] > to_beat:
                best = row
        return best

    def _best_layout(self, softmax: str, batch_size: int) -> Row | None:
        """Choose the fastest layout that fits in memory, and shard the features only if memory needs it."""
        config = self._suited(softmax, batch_size)
        for sharded in (config.parallel.shard_features, True):
            job = Job(replace(config, parallel=replace(config.parallel, shard_features=sharded)), self.counts)
            layouts = candidates(job, self.hardware)
            if fitting := [layout for layout in layouts if self._row(job, layout)["fits"]]:
                return self._row(job, fastest(job, fitting, self.hardware, self.speeds))
        return None

    def _suited(self, softmax: str, batch_size: int) -> PlanConfig:
        """Return the settings for a batch size, with a rate, a span and a number of samples that suit it."""
        config, given = self.config, self.config.train.batch_size
        lr, span, samples = config.optimizer.lr, config.train.span, config.softmax.samples
        if batch_size < given:
            span = max(span * batch_size // given, 1)
            if lr and config.optimizer.name != "sgd":
                lr = float(f"{lr * adamw_rate(batch_size) / adamw_rate(given):.3g}")
        elif batch_size > given and softmax == "sampled" and not config.softmax.block:
            samples = max(samples, batch_size // _MOST_EXAMPLES_A_SAMPLE)
        return replace(
            config,
            train=replace(config.train, batch_size=batch_size, span=span),
            optimizer=replace(config.optimizer, lr=lr),
            softmax=replace(config.softmax, name=softmax, samples=samples),
        )

    def _row(self, job: Job, layout: Layout) -> Row:
        config, estimate = job.config, job.estimate(layout, self.hardware, self.speeds)
        rate = config.train.batch_size / estimate.seconds
        tokens, budget = tokens_seen(config, int(self.counts.sum()), rate), config.train.budget
        hours = (budget if budget and tokens != config.train.tokens else tokens / rate) / 3600
        fits = job.node_bytes(layout, self.hardware) <= self.hardware.room(layout)
        notes = {
            "out of memory": not fits,
            "one process": layout.workers == 1,
            "extrapolated": layout.device == "cpu"
            and layout.cores > min(_CHECKED_CORES, self.hardware.cores),
        }
        suited = {
            "train.span": (config.train.span, self.config.train.span),
            "optimizer.lr": (config.optimizer.lr, self.config.optimizer.lr),
            "softmax.samples": (config.softmax.samples, self.config.softmax.samples),
        }
        overrides = {
            **({"device": "cuda"} if layout.device == "cuda" else {}),
            "softmax": config.softmax.name,
            "train.batch_size": config.train.batch_size,
            **{key: value for key, (value, given) in suited.items() if value != given},
            **{f"parallel.{name}": getattr(layout, name) for name in ("vocab", "data", "threads")},
            **({"train.late_rows": "true"} if config.train.late_rows else {}),
            **({"train.streams": config.train.streams} if config.train.streams > 1 else {}),
            **({"parallel.shard_features": "true"} if config.parallel.shard_features else {}),
        }
        return {
            "softmax": config.softmax.name,
            "batch_size": config.train.batch_size,
            "layout": layout.shape,
            "workers": layout.workers,
            "tokens_per_second": rate,
            "hours": hours,
            "waiting_share": estimate.exchange_seconds / estimate.seconds,
            "cpu_seconds": estimate.cpu_seconds,
            "sent_bytes": estimate.sent_bytes,
            "worker_mib": estimate.memory_bytes / 2**20,
            "fits": fits,
            "note": ", ".join(note for note, applies in notes.items() if applies),
            "overrides": [f"{key}={value}" for key, value in overrides.items()],
        }


def calibrate(config: TrainConfig, counts: np.ndarray) -> Speeds:
    """Fit the price of each kind of work to steps of this model. Probes take turns, to share the noise."""
    sizes = {f"model.{key}": min(getattr(config.model, key), most) for key, most in _LARGEST_PROBE.items()}
    probes, rounds = [], list[list[float]]()
    for name, share, size in _PROBES:
        settings = {"softmax.name": name, "train.batch_size": size, **sizes}
        probes.append(_Probe(with_values(config, settings), counts, Layout(), share))
    while len(rounds) < _ROUNDS and (len(rounds) < 2 or sum(map(sum, rounds)) < _ENOUGH_SECONDS):
        rounds.append([probe.seconds() for probe in probes])
    seconds = np.median(rounds, axis=0)
    return Speeds(fit_prices([probe.job.work(Layout()) for probe in probes], seconds.tolist()))


def slowness(config: TrainConfig, counts: np.ndarray, layout: Layout) -> float:
    """Time one worker's steps here and now, and return the ratio to what typical cores would need.

    A GPU is judged by its matrix product alone, since compiling the step would take too long.
    """
    if layout.device == "cuda":
        rate = product_rate(layout.device, config.softmax.precision)
        torch.cuda.empty_cache()
        return TYPICAL_GPU_TFLOPS * 1e12 / rate
    size = min(config.train.batch_size, _PROBED_EXAMPLES_A_CORE * layout.threads)
    probe = _Probe(with_values(config, {"train.batch_size": size}), counts, layout)
    typical = probe.job.estimate(layout, Hardware(1, layout.threads), Speeds()).seconds
    return median(probe.seconds() for _ in range(_ROUNDS)) / typical


def fit_prices(works: list[Work], seconds: list[float]) -> Work:
    """Minimise the relative errors. Prices that the timings cannot tell apart keep their typical ratios."""
    typical = np.array(Speeds().seconds)
    shares = np.array(works) * typical / np.array(seconds)[:, None]
    overall = 1 / np.median(shares.sum(axis=1))
    system = np.vstack([shares * overall, _PRIOR_WEIGHT * np.eye(len(typical))])
    wanted = np.concatenate([np.ones(len(seconds)), np.full(len(typical), _PRIOR_WEIGHT)])
    return Work(*(np.linalg.lstsq(system, wanted)[0].clip(0.05) * overall * typical).tolist())


class _Probe:
    """A probe trains on made-up words, of which it has a share of the most that are worth the time."""

    def __init__(
        self, config: TrainConfig, counts: np.ndarray, layout: Layout, share: float | None = None
    ) -> None:
        most = max(_MOST_WEIGHTS // Size(config, counts).width, 256)
        counts = np.resize(counts, int(most * share) if share else min(most, len(counts))) + 0.1
        self._size, self._order, self._threads = config.train.batch_size, config.model.order, layout.threads
        span, rows = min(config.train.span, self._size), min(config.model.ngram_rows, most)
        settings = {"device": "cpu", "train.span": span, "model.subwords": False, "model.ngram_rows": rows}
        self.job = Job(with_values(config, settings), counts)
        self._step = step_for(Shard(self.job.config, counts, Mesh.alone()), layout.threads)
        self._edges = np.cumsum(counts / counts.sum())[:-1]
        self._shape = -(-self._size // span), span + self._order - 1
        self._number = 0

    def seconds(self) -> float:
        """Return the mean time of a few steps. One before them is left out, since it warms the caches."""
        times: list[float] = []
        while len(times) < 2 or sum(times[1:]) < _TURN_SECONDS:
            self._number += 1
            spans = np.searchsorted(self._edges, np.random.default_rng(self._number).random(self._shape))
            words = sliding_window_view(spans, self._order, 1).reshape(-1, self._order)[: self._size, ::-1]
            start = time.perf_counter()
            plan = self._step.plan(self._number, Examples(words[:, 1:], words[:, 0]))
            planned = time.perf_counter()
            self._step.run(plan, Rate(self._number, 1e-4, 0.9999)).item()
            # In a run, planning goes on beside the step, and takes only its share of the threads' time.
            times.append(time.perf_counter() - planned + (planned - start) / self._threads)
        return mean(times[1:])
