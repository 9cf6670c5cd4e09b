"""The figures that need test hosts or slowed links, and the plot of the predicted scaling.

The network is the recipe's for a billion tokens on eight nodes of 16 cores. A link is slowed by as much as
these cores are slower than the ones that they stand for.
"""

import signal
import time

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from distlm.config.schema import TrainConfig, as_typed, with_values
from distlm.data.dataset import Dataset
from distlm.data.synthetic import scaled_to
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.costs import Job, Speeds
from distlm.planning.learning import pace
from distlm.planning.planner import calibrate
from distlm.planning.recipe import choose
from distlm.studies.probe import kernel_rate

from corpora import novels, standard
from hosts import QUICK_VERDICTS, shell
from of_training import table_in
from page import PAGE, UNTRACKED, figure, rate
from support import distlm, rows, status

NODES, NODE_CORES, NODE_BYTES, LINK_GBPS, CORE_FLOPS = 8, 16, 2**35, 10, 80e9
CORES, TOKENS, WORDS = 2 ** np.arange(8), 10**9, 50_000
BENCH = ["bench.baselines=[]", "bench.seconds=1", "bench.repeats=1", UNTRACKED]


def counts_for(tokens):
    return scaled_to(tokens, Dataset.at([novels(WORDS)]).counts())


def hardware_of(cores):
    return Hardware(max(cores // NODE_CORES, 1), min(cores, NODE_CORES), LINK_GBPS, NODE_BYTES)


def chosen(tokens=TOKENS, cores=NODES * NODE_CORES):
    choices = choose(TrainConfig(), set(), counts_for(tokens), hardware_of(cores), False)
    return {key: value for key, value, _ in choices}


def gbps_for(cores):
    """Return the speed of the links of as many nodes as so many of this machine's cores are worth."""
    return LINK_GBPS * max(kernel_rate(cores) for _ in range(5)) / (NODE_CORES * CORE_FLOPS)


@figure()
def test_predicted_scaling():
    """It goes by the typical core of the cost model, so it is the same on any machine."""
    picture = Figure(figsize=(7.6, 4.2), layout="constrained")
    axes = picture.add_subplot(
        title="Predicted time to the same perplexity, on nodes of 16 cores at 10 Gbit/s"
    )
    for name, tokens in {"1B": TOKENS, "250M": TOKENS // 4, "50M": TOKENS // 20}.items():
        hours, counts = [], counts_for(tokens)
        for cores in CORES.tolist():
            config = with_values(TrainConfig(), chosen(tokens, cores))
            hours.append(pace(config, counts, tokens, hardware_of(cores), Speeds()).seconds / 3600)
        label = f"{name} tokens, {config.model.features} features"
        (line,) = axes.plot(CORES, hours, "o--", markersize=3, label=label)
        axes.plot(CORES, hours[0] / CORES, ":", color="0.6", label="ideal" if name == "50M" else None)
        axes.annotate(
            f"  {hours[0] / hours[-1]:.0f}x", (CORES[-1], hours[-1]), color=line.get_color(), va="center"
        )
        sooner = {f"{CORES[at]} cores": f"{hours[0] / hours[at]:.0f}" for at in (4, 5, 7)}
        yield {"Predicted speed-up over one core": label} | sooner
    axes.set(xscale="log", yscale="log", xlabel="cores", ylabel="hours", xlim=(0.9, 200))
    axes.xaxis.set_ticks(CORES, labels=map(str, CORES))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    picture.savefig(PAGE.parent / "scaling.png", dpi=130)


@figure()
def test_workers(hosts, tmp_path):
    data, settings, shared, own = novels(WORDS), chosen(), gbps_for(2), gbps_for(1)
    counts = Dataset.at([data]).counts()
    speeds = calibrate(with_values(TrainConfig(), settings), counts)

    def timed(name, layout, hardware, changes, run=distlm):
        typed = [f"{key}={as_typed(value)}" for key, value in (settings | changes).items()]
        out = tmp_path / layout.shape
        run("bench", data, "--out", out, f"bench.layouts=[{layout.shape}]", *typed, *BENCH).ok()
        (row,), config = table_in(out / "results.csv"), with_values(TrainConfig(), settings | changes)
        predicted = config.train.batch_size / Job(config, counts).estimate(layout, hardware, speeds).seconds
        found = {"Layout": name, "Tokens/s": rate(row["tokens_per_second"]), "Predicted": rate(predicted)}
        return (
            found
            | {"Share of the limit": f"{float(row['share_of_limit']):.0%}"}
            | ({"Waiting": f"{float(row['waiting_share']):.1%}"} if hardware.nodes > 1 else {})
        )

    yield timed(
        "One worker, two threads, no late rows", Layout(1, 1, 2), Hardware(1, 2), {"train.late_rows": False}
    )
    shell(f"tc qdisc add dev lo root tbf rate {shared}gbit burst 1mb latency 50ms")
    try:
        yield timed(f"Eight workers that share {shared:.1f} Gbit/s", Layout(1, 8), Hardware(1, 2), {})
    finally:
        shell("tc qdisc delete dev lo root")
    hosts.start_head()
    hosts.add("a", "b", cpus=1, prepare=lambda host: host.limit(f"{own}gbit"))
    yield timed(
        f"Two hosts of one core, at {own:.1f} Gbit/s each",
        Layout(1, 2),
        Hardware(2, 1, own),
        {"train.batch_size": settings["train.batch_size"] * 2 // NODES},
        lambda *words: hosts.head.distlm(*words, f"ray.address={hosts.address}").finish(1200),
    )
    hosts.power_off()


@figure()
def test_recovery(hosts, tmp_path):
    """Ray has its own settings for giving a node up."""
    hosts.env = {name: value for name, value in hosts.env.items() if name not in QUICK_VERDICTS}
    hosts.start_head()
    hosts.add("a", "b", cpus=1, prepare=lambda host: host.limit("1gbit"))
    settings = ["parallel.data=1", "parallel.max_workers=2", "train.log_every=1", "checkpoint.every_steps=50"]
    settings += ["model=mlp9", UNTRACKED, f"ray.address={hosts.address}"]
    driver = hosts.head.distlm("train", standard("brown"), "--run", run := tmp_path / "run", *settings)
    faults = {
        "A worker is killed": lambda worker: hosts[worker["node"]].signal(worker["pid"], signal.SIGKILL),
        "A worker freezes": lambda worker: hosts[worker["node"]].signal(worker["pid"], signal.SIGSTOP),
        "A node is powered off, under an elastic layout": lambda worker: hosts[worker["node"]].power_off(),
    }
    for name, fault in faults.items():
        driver.until(lambda: rows(run, "loss") and (now := status(run))["checkpoint"] and now["workers"])
        time.sleep(20)  # Faults are rare, so the run has long been steady when one comes.
        starts, began = driver.err.count("training for"), time.monotonic()
        fault(status(run)["workers"][1])
        driver.until(lambda starts=starts: driver.err.count("training for") > starts, 300)
        resumed = status(run)["checkpoint"]["step"]
        driver.until(lambda resumed=resumed: status(run)["step"] > resumed)
        yield {"Fault": name, "Seconds until it trains again": f"{time.monotonic() - began:.0f}"}
    hosts.power_off()
