"""`make bench-scaling` times real workers on slowed links, checks the cost model, and draws docs/scaling.png.

BOOKS names the prepared books of docs/results.md. The network is the recipe's for a billion such tokens on
eight nodes of 16 cores. A link is slowed by as much as these cores are slower than the ones they stand for.
"""

import csv
import os

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from distlm.config.schema import TrainConfig, as_typed, with_values
from distlm.data.dataset import Dataset
from distlm.machine import local_cores
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.costs import Job, Speeds, Work
from distlm.planning.learning import pace
from distlm.planning.planner import calibrate
from distlm.planning.recipe import choose
from distlm.studies.probe import kernel_rate

from hosts import shell
from support import ROOT, distlm

pytestmark = pytest.mark.skipif("BOOKS" not in os.environ, reason="needs BOOKS, the prepared books")

NODES, NODE_CORES, NODE_BYTES, LINK_GBPS, CORE_FLOPS = 8, 16, 2**35, 10, 80e9
CORES, TOKENS = 2 ** np.arange(8), 10**9
BENCH = ["bench.baselines=[]", "bench.seconds=1", "bench.repeats=1", "tracking.enabled=false"]


def counts_for(tokens):
    counts = Dataset.at([os.environ["BOOKS"]]).counts()
    return np.round(counts * (tokens / counts.sum())).astype(np.int64)


def hardware_of(cores):
    return Hardware(max(cores // NODE_CORES, 1), min(cores, NODE_CORES), LINK_GBPS, NODE_BYTES)


def chosen(tokens=TOKENS, cores=NODES * NODE_CORES):
    return {
        key: value
        for key, value, _ in choose(TrainConfig(), set(), counts_for(tokens), hardware_of(cores), False)
    }


def typed(settings):
    return [f"{key}={as_typed(value)}" for key, value in settings.items()]


def gbps_for(cores):
    """Return the speed of the links of as many nodes as so many of this machine's cores are worth."""
    return LINK_GBPS * max(kernel_rate(cores) for _ in range(5)) / (NODE_CORES * CORE_FLOPS)


def timed(out, shape, settings):
    print(
        distlm(
            "bench", os.environ["BOOKS"], "--out", out, f"bench.layouts=[{shape}]", *typed(settings), *BENCH
        )
        .ok()
        .out
    )
    with open(out / "results.csv") as file:
        return next(csv.DictReader(file))


def test_eight_workers_on_one_slowed_link(tmp_path):
    """One worker needs no late rows, and is faster without them."""
    settings, gbps = chosen(), gbps_for(local_cores())
    print(f"\n{' '.join(typed(settings))}\nall links together: {gbps:.2f} Gbit/s")
    one = timed(tmp_path / "one", f"1x1x{local_cores()}", settings | {"train.late_rows": False})
    shell(f"tc qdisc add dev lo root tbf rate {gbps}gbit burst 1mb latency 50ms")
    try:
        eight = timed(tmp_path / "eight", "1x8", settings)
    finally:
        shell("tc qdisc delete dev lo root")
    print(f"eight against one: {float(eight['tokens_per_second']) / float(one['tokens_per_second']):.1%}")


def test_the_cost_model_against_real_workers(tmp_path):
    settings, counts = chosen(), Dataset.at([os.environ["BOOKS"]]).counts()
    before = calibrate(config := with_values(TrainConfig(), settings), counts)
    rows = {workers: timed(tmp_path / str(workers), f"1x{workers}", settings) for workers in (2, 4, 8, 16)}
    speeds = Speeds(Work(*np.mean([before.seconds, calibrate(config, counts).seconds], axis=0).tolist()))
    print(speeds, "workers: a step's seconds, measured and predicted; a worker's MB, likewise", sep="\n")
    for workers, row in rows.items():
        estimate = Job(config, counts).estimate(Layout(1, workers), Hardware(1, local_cores()), speeds)
        seconds = config.train.batch_size / float(row["tokens_per_second"])
        sent = f"{float(row['sent_bytes']) / 1e6:.1f} {estimate.sent_bytes / 1e6:.1f}"
        print(f"{workers}: {seconds:.2f} {estimate.seconds:.2f}; {sent}")


@pytest.mark.parametrize("late", [True, False])
def test_two_hosts_with_a_nodes_examples_each(hosts, tmp_path, late):
    gbps, settings = gbps_for(1), chosen()
    settings |= {"train.batch_size": settings["train.batch_size"] * 2 // NODES, "train.late_rows": late}
    hosts.start_head()
    hosts.add("a", "b", cpus=1, prepare=lambda host: host.limit(f"{gbps}gbit"))
    command = [
        "bench",
        os.environ["BOOKS"],
        "--out",
        tmp_path,
        "bench.layouts=[1x2]",
        f"ray.address={hosts.address}",
    ]
    print(f"\neach link: {gbps:.2f} Gbit/s, late rows: {late}")
    print(hosts.head.distlm(*command, *typed(settings), *BENCH, "bench.seconds=30").finish(1200).ok().out)
    hosts.power_off()


def test_the_plot():
    """It goes by the typical core of the cost model, so it is the same on any machine."""
    figure = Figure(figsize=(7.6, 4.2), layout="constrained")
    axes = figure.add_subplot(
        title="Predicted time to the same perplexity, on nodes of 16 cores at 10 Gbit/s"
    )
    for tokens in (TOKENS, TOKENS // 4, TOKENS // 20):
        configs = [with_values(TrainConfig(), chosen(tokens, int(cores))) for cores in CORES]
        paces = [
            pace(config, counts_for(tokens), tokens, hardware_of(int(cores)), Speeds())
            for config, cores in zip(configs, CORES, strict=True)
        ]
        hours = np.array([found.seconds / 3600 for found in paces])
        label = (
            f"{EngFormatter(sep='')(tokens).replace('G', 'B')} tokens, {configs[0].model.features} features"
        )
        (line,) = axes.plot(CORES, hours, "o--", markersize=3, label=label)
        axes.plot(
            CORES, hours[0] / CORES, ":", color="0.6", label="ideal" if tokens == TOKENS // 20 else None
        )
        axes.annotate(
            f"  {hours[0] / hours[-1]:.0f}x", (CORES[-1], hours[-1]), color=line.get_color(), va="center"
        )
        print(
            f"\n{label}",
            *(
                f"{cores}: {found} {hours[0] / own:.1f}x"
                for cores, found, own in zip(CORES, paces, hours, strict=True)
            ),
            sep="\n",
        )
    axes.set(xscale="log", yscale="log", xlabel="cores", ylabel="hours", xlim=(0.9, 200))
    axes.xaxis.set_ticks(CORES, labels=map(str, CORES))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(ROOT / "docs/scaling.png", dpi=130)
