"""This module measures each point of a grid with the trainer's own workers, stepper and metrics file."""

import json
import logging
import time
from contextlib import closing
from functools import cache, partial
from typing import Any

from distlm.config.schema import BenchConfig
from distlm.data.dataset import Dataset
from distlm.data.synthetic import zipf_dataset
from distlm.errors import DistlmError, Interrupted, OutOfMemory, UserError
from distlm.model.size import Size
from distlm.parallel.layout import Layout
from distlm.runtime.checks import Requirements
from distlm.runtime.cluster import Cluster
from distlm.runtime.group import WorkerGroup
from distlm.step.schedule import Schedule
from distlm.store.folder import Folder
from distlm.studies.baselines import BASELINES
from distlm.studies.grid import Point
from distlm.studies.probe import Probe, machine
from distlm.training.checkpoints import Position
from distlm.training.hogwild import worker_for
from distlm.training.lease import Lease
from distlm.training.logger import RunLogger
from distlm.training.stepper import Stepper

MEASUREMENTS = "measurements.jsonl"
OUT_OF_MEMORY = "out of memory"

_SCRATCH = ".distlm-bench"
_FEWEST_STEPS = 3
_WARM_UP_SHARE = 0.3

Measurement = dict[str, Any]

log = logging.getLogger(__name__)


def run_bench(
    config: BenchConfig, points: list[Point], cluster: Cluster, out: Folder
) -> dict[Point, list[Measurement]]:
    """Measure the points in `bench.repeats` rounds, skipping the measurements that `out` already holds."""
    lease, found = Lease(out / _SCRATCH, layout=None), {point: list[Measurement]() for point in points}
    machines_for = cache(partial(_machines, config, cluster))
    try:
        lines = out.get(MEASUREMENTS).splitlines() if out.exists(MEASUREMENTS) else []
        stored = list(map(json.loads, lines))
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
                    stored.append(measurement)
                    out.put(MEASUREMENTS, "".join(json.dumps(each) + "\n" for each in stored).encode())
    finally:
        lease.release("finished")
    lease.run.delete("")
    return {point: done[: config.bench.repeats] for point, done in found.items()}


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
    data = (
        Dataset(Folder(point.data))
        if point.data
        else zipf_dataset(lease.run / f"zipf-{point.vocab_size}", point.vocab_size)
    )
    worker = partial(BASELINES.get(point.method, worker_for), config=config, data=data)
    schedule, logger = Schedule(config, data.tokens("train")), RunLogger(lease, None)
    needs = Requirements(data, precision=config.softmax.precision)
    logger.begin(0, 0, schedule.total_steps)
    try:
        with (
            closing(logger),
            cluster.group(point.layout, config.parallel.strategy, needs) as group,
        ):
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
        return float(
            sum(new[column] - old[column] for old, new in zip(before, after, strict=True))
            / len(after)
            / steps
        )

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
