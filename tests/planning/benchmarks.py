"""`make bench-scaling` holds the cost model to real workers, and draws docs/scaling.png."""

import csv

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from distlm.data.dataset import Dataset
from distlm.machine import local_cores
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.costs import Job, Speeds, Work
from distlm.planning.planner import calibrate
from distlm.store.folder import Folder

from support import ROOT, distlm, prepare_europarl, train_config

MEASURED = ["softmax=sampled", "train.batch_size=32768"]
CURVES = {
    "batch 131,072, spans of 32": ["softmax=sampled", "train.batch_size=131072", "train.span=32"],
    "batch 131,072": ["softmax=sampled", "train.batch_size=131072"],
    "batch 32,768": MEASURED,
    "recipe=large (batch 16,384)": ["recipe=large"],
}
CORES, NODE_CORES = 2 ** np.arange(8), 16


def predicted_rate(settings, counts, speeds, cores):
    nodes, config = max(cores // NODE_CORES, 1), train_config(*settings)
    estimate = Job(config, counts).estimate(
        Layout(1, nodes, cores // nodes), Hardware(nodes, NODE_CORES), speeds
    )
    return config.train.batch_size / estimate.seconds


def draw(counts, speeds, measured_speed_up):
    figure = Figure(figsize=(7.6, 4.2), layout="constrained")
    axes = figure.add_subplot(title="The sampled softmax and the default model, on Europarl")
    axes.axvspan(2, 2 * CORES[-1], color="0.95")
    axes.text(2.1, 1.02, "predicted: nodes of 16 cores, 10 Gbit/s", color="0.35", va="bottom")
    axes.plot(CORES, CORES, ":", color="0.5", label="ideal")
    for label, settings in CURVES.items():
        rates = np.array([predicted_rate(settings, counts, speeds, int(cores)) for cores in CORES])
        (line,) = axes.plot(CORES, rates / rates[0], "--", label=label)
        axes.annotate(
            f" {rates[-1] / rates[0]:.0f}x",
            (CORES[-1], rates[-1] / rates[0]),
            color=line.get_color(),
            va="top" if "recipe" in label else "baseline",
        )
        print(f"{label}: {rates[0]:,.0f} tokens/s on one core; speed-ups {np.round(rates / rates[0], 1)}")
    axes.plot(
        [1, 2], [1, measured_speed_up], "o-", color="black", label="measured: two threads, batch 32,768"
    )
    axes.set(xscale="log", yscale="log", xlabel="cores", ylabel="speed-up over one core", xlim=(0.9, 180))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(CORES)
        axis.set_major_formatter(EngFormatter(sep=""))
        axis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(ROOT / "docs/scaling.png", dpi=130)


def test_real_workers_against_the_model(tmp_path):
    data = prepare_europarl(tmp_path / "europarl")
    config, counts = train_config(*MEASURED), Dataset(Folder(data)).counts()
    grid = ["bench.layouts=[1x1,1x1x2,1x2,1x4,1x8,1x16]", "bench.baselines=[]", "bench.seconds=4"]
    before = calibrate(config, counts)
    print(
        distlm("bench", data, "--out", tmp_path / "bench", *MEASURED, *grid, "tracking.enabled=false")
        .ok()
        .out
    )
    speeds = Speeds(Work(*np.mean([before.seconds, calibrate(config, counts).seconds], axis=0)))

    with open(tmp_path / "bench/results.csv") as file:
        rows = {row["layout"]: row for row in csv.DictReader(file)}
    print(speeds, "layout: CPU ms measured and predicted; bytes measured and predicted", sep="\n")
    for shape, row in rows.items():
        layout = Layout(*map(int, shape.split("x")))
        estimate = Job(config, counts).estimate(layout, Hardware(1, local_cores()), speeds)
        times = f"{float(row['cpu_ms']):.0f} {1000 * estimate.cpu_seconds:.0f}"
        print(f"{shape}: {times}; {float(row['sent_bytes']):,.0f} {estimate.sent_bytes:,.0f}")
    draw(counts, speeds, float(rows["1x1x2"]["speed_up"]))
