"""A benchmark expands the `bench.*` settings into points, each a method and a layout on one problem.

It measures them with the trainer's own workers, stepper and metrics file.
"""

import itertools
import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any

from distlm.config.schema import BenchConfig, TrainConfig, with_values
from distlm.data.dataset import Dataset, fingerprint
from distlm.data.synthetic import VOCAB_SIZE, zipf_dataset
from distlm.errors import DistlmError, Interrupted, OutOfMemory, UserError
from distlm.model.network import Size
from distlm.model.softmax import OUTPUT_LAYERS
from distlm.parallel.layout import Layout
from distlm.runtime.checks import Requirements
from distlm.runtime.cluster import Cluster
from distlm.runtime.group import WorkerGroup
from distlm.step.schedule import Schedule
from distlm.store.folder import Folder
from distlm.studies.baselines import BASELINES
from distlm.studies.probe import Probe, machine
from distlm.training.checkpoints import Position
from distlm.training.hogwild import worker_for
from distlm.training.identity import fixed_settings
from distlm.training.lease import Lease
from distlm.training.metrics import RunLogger, Stepper
from distlm.training.run import with_layout

MEASUREMENTS = "measurements.jsonl"
OUT_OF_MEMORY = "out of memory"
ONE_PROCESS, DISTRIBUTED = ("cross_entropy", "chunked", "sparse"), ("ddp", "loss_parallel")

_ENDLESS_EPOCHS = 10**6
_SCRATCH = ".distlm-bench"
_FEWEST_STEPS = 3
_WARM_UP_SHARE = 0.3

Measurement = dict[str, Any]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Point:
    method: str
    """The method is one of distlm's softmaxes, or a baseline."""
    layout: Layout
    data: str | None
    """This is the location of prepared data, or None for synthetic text."""
    vocab_size: int
    batch_size: int
    series: str
    """Points with the same series form one scaling curve."""
    scheme: str = "mesh"

    @property
    def is_baseline(self) -> bool:
        return self.method in BASELINES

    @property
    def softmax(self) -> str:
        return _softmax_of(self.method)

    @property
    def growth(self) -> float:
        """Return the power of the vocabulary size with which the work of a step grows."""
        return OUTPUT_LAYERS[self.softmax].growth

    @property
    def name(self) -> str:
        scheme = " hogwild" if self.scheme == "hogwild" else ""
        return self.method if self.is_baseline else f"distlm {self.method}{scheme}"

    def __str__(self) -> str:
        return f"{self.name} {self.layout.shape}, V={self.vocab_size:,}, batch {self.batch_size:,}"

    def config(self, base: BenchConfig) -> TrainConfig:
        own = {
            "softmax.name": self.softmax,
            "parallel.scheme": self.scheme,
            "train.batch_size": self.batch_size,
        }
        endless = {"train.epochs": _ENDLESS_EPOCHS, "train.tokens": None}
        return with_layout(with_values(base.of_training(), own | endless), self.layout)

    def key(self, base: BenchConfig, machines: object) -> str:
        """Hash all that affects the speed, so that repeats of one measurement have the same key."""
        config, text = self.config(base), self.data and Dataset(Folder(self.data)).fingerprint
        problem = [self.method, self.data, text, self.vocab_size, base.bench.seconds, config.train.log_every]
        settings = [fixed_settings(config), config.device, asdict(config.parallel), asdict(config.softmax)]
        return fingerprint([problem, settings, machines])


def points(config: BenchConfig, datasets: Sequence[Dataset], cores: int, node_cores: int) -> list[Point]:
    """List the points in the order of measuring, which keeps distlm next to its baselines on a problem."""
    grid, found = config.bench, list[Point]()
    if grid.scaling == "vocab" and datasets:
        raise UserError(
            "bench.scaling=vocab makes up its own words; leave DATA out, and set bench.vocab_sizes"
        )
    layouts = [_parse_layout(text, config) for text in grid.layouts] or _default_layouts(config, cores)
    softmaxes = grid.softmaxes or [config.softmax.name]
    model = config.model
    is_plain = not (model.tied or model.subwords or model.nonnegative or config.train.freeze_features)
    chosen = [name for name in grid.baselines if _softmax_of(name) in softmaxes]
    if chosen and not (is_plain and config.optimizer.name == "adamw"):
        raise UserError(
            "the baselines use AdamW and plain features; to time others, set 'bench.baselines=[]'"
        )
    sources: list[tuple[str | None, int]] = [(data.folders[0].location, data.vocab_size) for data in datasets]
    sources += [(None, size) for size in grid.vocab_sizes or ([] if datasets else [VOCAB_SIZE])]
    fewest = min(layout.cores for layout in layouts)

    for (data, size), batch, layout in itertools.product(
        sources, grid.batch_sizes or [config.train.batch_size], layouts
    ):
        grown = {"vocab": size, "batch": batch}
        if grid.scaling in grown:
            grown[grid.scaling] = grown[grid.scaling] * layout.cores // fewest
        if layout.vocab > grown["vocab"]:
            raise UserError(f"bench.layouts has {layout.vocab} shards for {grown['vocab']} words; use fewer")
        marks = {name: "+" * (name == grid.scaling) for name in grown}
        source = data.partition("?")[0].rstrip("/").rpartition("/")[2] if data else "Zipf"
        series = f"{source}, V={size:,}{marks['vocab']}, batch {batch:,}{marks['batch']}"
        baselines = _baselines(layout, chosen, node_cores)
        problem = data, grown["vocab"], grown["batch"], series
        for softmax, scheme in itertools.product(softmaxes, grid.schemes or [config.parallel.scheme]):
            shape = replace(layout, vocab=1, data=layout.workers) if scheme == "hogwild" else layout
            found.append(Point(softmax, shape, *problem, scheme))
        found += [Point(method, shape, *problem) for method, shape in baselines]
    return list(dict.fromkeys(found))


def _softmax_of(method: str) -> str:
    return "sampled" if method == "sparse" else "exact" if method in BASELINES else method


def _baselines(layout: Layout, baselines: Sequence[str], node_cores: int) -> Iterator[tuple[str, Layout]]:
    """Give each baseline as many cores as the layout has. A single process gets a node's at most."""
    one_process = replace(layout, vocab=1, data=1, threads=min(layout.cores, node_cores))
    shapes = dict.fromkeys(ONE_PROCESS, one_process)
    if layout.workers > 1:
        shapes["ddp"] = replace(layout, vocab=1, data=layout.workers)
        shapes["loss_parallel"] = replace(layout, vocab=layout.workers, data=1)
    return ((name, shapes[name]) for name in baselines if name in shapes)


def _parse_layout(text: str, config: BenchConfig) -> Layout:
    vocab, data, threads = [*map(int, text.split("x")), config.parallel.threads or 1][:3]
    return Layout(vocab, data, threads, config.device)


def _default_layouts(config: BenchConfig, cores: int) -> list[Layout]:
    """Return the layout that `parallel` fixes, or else 1, 2, 4 and more vocabulary shards while they fit."""
    data, threads = config.parallel.data or 1, config.parallel.threads or 1
    most = max(cores // (data * threads), 1)
    powers = [2**power for power in range(most.bit_length())]
    shards = [config.parallel.vocab] if config.parallel.vocab else powers
    return [Layout(vocab, data, threads, config.device) for vocab in shards]


def run_bench(config: BenchConfig, out: Folder) -> dict[Point, list[Measurement]]:
    """Lay out the points for the machine or the cluster, and return the repeats of each."""
    datasets = [Dataset(Folder(path)) for path in config.data_paths]
    with Cluster(config) as cluster:
        cluster.await_nodes()
        units = cluster.hardware.gpus if config.device == "cuda" else cluster.cores
        grid = points(config, datasets, units, cluster.hardware.cores)
        cluster.check(
            max((point.layout for point in grid), key=lambda layout: (layout.workers, layout.cores))
        )
        return _measure_all(config, grid, cluster, out)


def _measure_all(
    config: BenchConfig, points: list[Point], cluster: Cluster, out: Folder
) -> dict[Point, list[Measurement]]:
    """Measure the points in `bench.repeats` rounds, skipping the measurements that `out` already holds."""
    lease, found = Lease(out / _SCRATCH, layout=None), {point: list[Measurement]() for point in points}
    machines_for = cache(partial(_machines, config, cluster))
    try:
        stored = stored_measurements(out)
        for repeat in range(config.bench.repeats):
            for point, done in found.items():
                key = point.key(config, machines_for(point.layout))
                if not repeat:
                    done += [each for each in stored if each["key"] == key]
                if len(done) > repeat or any("failure" in each for each in done):
                    continue
                cluster.start_ray([each.layout for each in points])
                measurement = {"key": key, "point": str(point), **_attempt(config, point, cluster, lease)}
                done.append(measurement)
                outcome = measurement.get("failure") or f"{measurement['tokens_per_second']:,.0f} tokens/s"
                log.info("round %d of %d: %s: %s", repeat + 1, config.bench.repeats, point, outcome)
                # Any other failure is not stored, so that the next call tries the point again.
                if measurement.get("failure", OUT_OF_MEMORY) == OUT_OF_MEMORY:
                    add_measurement(out, measurement)
    finally:
        lease.release("finished")
    lease.run.delete("")
    return {point: done[: config.bench.repeats] for point, done in found.items()}


def stored_measurements(out: Folder) -> list[Measurement]:
    return list(map(json.loads, out.get(MEASUREMENTS).splitlines())) if out.exists(MEASUREMENTS) else []


def add_measurement(out: Folder, measurement: Measurement) -> None:
    lines = (json.dumps(each) + "\n" for each in (*stored_measurements(out), measurement))
    out.put(MEASUREMENTS, "".join(lines).encode())


def _machines(config: BenchConfig, cluster: Cluster, layout: Layout) -> list[dict[str, Any]]:
    """Describe each node that a layout's workers get. On a cluster, only the workers can tell."""
    if cluster.is_local:
        return [machine(layout.device)]
    with cluster.group(layout, config.parallel.strategy, Requirements()) as group:
        described = group.build(lambda context: context.layout.device).call(machine)
        by_node = {member["node_id"]: each for member, each in zip(group.members, described, strict=True)}
    return sorted(by_node.values(), key=str)


def _attempt(base: BenchConfig, point: Point, cluster: Cluster, lease: Lease) -> Measurement:
    config = point.config(base)
    if point.data:
        data = Dataset(Folder(point.data))
    else:
        data = zipf_dataset(lease.run / f"zipf-{point.vocab_size}", point.vocab_size)
    worker = partial(BASELINES.get(point.method, worker_for), config=config, data=data)
    schedule, logger = Schedule(config, data.tokens("train")), RunLogger(lease, None)
    needs = Requirements(data, precision=config.softmax.precision)
    logger.begin(0, 0, schedule.total_steps)
    try:
        with closing(logger), cluster.group(point.layout, config.parallel.strategy, needs) as group:
            probes = group.build(partial(Probe, make=worker))
            stepper = Stepper(probes, schedule, logger, config.train.log_every)
            measurement = _measure(probes, stepper, schedule, base.bench.seconds, cluster)
            rates = probes.call(lambda probe: probe.product_rates(needs.precision))
            fastest, plain = map(sum, zip(*rates, strict=True))
            operations = Size(config, data.counts()).limiting_operations
            described = probes.call(lambda _: machine(config.device))
            machines = list({str(each): each for each in described}.values())
            nodes = len({member["node_id"] for member in group.members})
    except OutOfMemory:
        return {"failure": OUT_OF_MEMORY}
    except (Interrupted, UserError):
        raise
    except DistlmError as error:
        return {"failure": str(error)}
    limits = {"limit": fastest / operations, "mm_limit": plain / operations}
    return measurement | limits | {"call": lease.attempt, "nodes": nodes, "machines": machines}


def _measure(
    group: WorkerGroup[Probe], stepper: Stepper, schedule: Schedule, seconds: float, cluster: Cluster
) -> Measurement:
    position = Position()

    def train_for(seconds: float) -> None:
        first, end = position.step, time.monotonic() + seconds
        stepper.restart_clock()
        while time.monotonic() < end or position.step < first + _FEWEST_STEPS:
            if cluster.stop():
                raise Interrupted("what was measured is kept; run the same command again to go on")
            stepper.advance(position, schedule.total_steps)

    train_for(_WARM_UP_SHARE * seconds)
    first, started, before = position.step, position.train_seconds, group.call(lambda probe: probe.totals())
    train_for(seconds)
    steps = position.step - first
    wall = position.train_seconds - started
    after = group.call(lambda probe: probe.totals())

    def mean_growth(column: int) -> float | None:
        if after[0][column] is None:
            return None
        growth = sum(new[column] - old[column] for old, new in zip(before, after, strict=True))
        return float(growth / len(after) / steps)

    peak, idle = max(group.call(lambda probe: probe.memory()))
    return {
        "tokens_per_second": (schedule.tokens_through(position.step) - schedule.tokens_through(first)) / wall,
        "step_seconds": wall / steps,
        "sent_bytes": mean_growth(0),
        "waiting_seconds": mean_growth(1),
        "cpu_seconds": mean_growth(2),
        "peak_bytes": peak,
        "idle_bytes": idle,
    }
