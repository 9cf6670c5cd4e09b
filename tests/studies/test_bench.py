import csv
import json
import shutil

import pytest
from mlflow import MlflowClient

from distlm.config.compose import Settings
from distlm.config.schema import BASELINES, BenchConfig
from distlm.runtime.cluster import Cluster
from distlm.studies import bench, probe
from distlm.studies.bench import points
from distlm.studies.results import summarise

from support import distlm, files, made_up_text

QUICK = ["model.order=3", "model.features=4", "bench.seconds=0.1", "bench.repeats=1", "train.batch_size=32"]


def grid(*overrides):
    return points(Settings(BenchConfig, overrides).load(), [], cores=4, node_cores=2)


def table(out):
    with (out / "results.csv").open() as file:
        return list(csv.DictReader(file))


def test_baselines_get_the_same_cores():
    found = [(point.method, point.layout.shape) for point in grid("bench.layouts=[2x2]")]
    assert found == [
        ("exact", "2x2x1"),
        ("cross_entropy", "1x1x2"),  # all that a node has
        ("chunked", "1x1x2"),
        ("ddp", "1x4x1"),
        ("loss_parallel", "4x1x1"),
    ]


def test_hogwild_takes_a_layouts_workers_and_is_a_series_of_its_own():
    found = grid("bench.layouts=[1x1,2x1]", "bench.schemes=[mesh,hogwild]", "softmax=sampled")
    rows = summarise({point: [measurement(rate)] for point, rate in zip(found, (10, 9, 12, 18), strict=True)})
    assert [(row["method"], row["layout"], row["speed_up"]) for row in rows[2:]] == [
        ("distlm sampled", "2x1x1", 1.2),
        ("distlm sampled hogwild", "1x2x1", 2),
    ]
    assert found[-1].config(BenchConfig()).parallel.scheme == "hogwild"


@pytest.mark.parametrize(
    ("scaling", "sizes", "rates", "efficiency"),
    [
        ("strong", [(100, 8)] * 3, [10, 20, 20], [1, 1, 0.5]),
        ("vocab", [(100, 8), (200, 8), (400, 8)], [10, 10, 5], [1, 1, 0.5]),
        ("batch", [(100, 8), (100, 16), (100, 32)], [10, 20, 20], [1, 1, 0.5]),
    ],
)
def test_scaling(scaling, sizes, rates, efficiency):
    found = grid(
        f"bench.scaling={scaling}", "bench.vocab_sizes=[100]", "bench.batch_sizes=[8]", "bench.baselines=[]"
    )
    assert [(point.vocab_size, point.batch_size) for point in found] == sizes
    rows = summarise({point: [measurement(rate)] for point, rate in zip(found, rates, strict=True)})
    assert [row["efficiency"] for row in rows] == efficiency


def test_every_size_of_a_weak_scaling_has_its_one_process_baseline():
    found = grid("bench.scaling=vocab", "bench.vocab_sizes=[100]", "bench.baselines=[chunked]")
    assert [point.vocab_size for point in found if point.is_baseline] == [100, 200, 400]


def measurement(rate):
    sizes = dict.fromkeys(["sent_bytes", "peak_bytes", "idle_bytes", "nodes"], 1)
    times = {"step_seconds": 2.0, "cpu_seconds": 1.5, "waiting_seconds": 0.5, "limit": 100, "mm_limit": 50}
    return {"tokens_per_second": rate, "machines": [], **sizes, **times}


def test_ratios_are_of_medians_and_to_the_best_rival():
    rates = [[50, 60, 100], [10], [30], [20], [12]]
    row, *_ = summarise(
        dict(zip(grid("bench.layouts=[2x1]"), ([*map(measurement, each)] for each in rates), strict=True))
    )
    assert (row["tokens_per_second"], row["rates"], row["spread"]) == (60, "50 60 100", 50 / 60)
    assert (row["vs_one_process"], row["vs_distributed"]) == (2, 3)
    assert (row["share_of_limit"], row["waiting_share"], row["computing_ms"]) == (0.6, 0.25, 1500)


@pytest.mark.cluster
def test_a_real_benchmark_with_every_baseline(data, store, tmp_path):
    out, tracking = tmp_path / "bench", [f"tracking.uri={store}", "tracking.experiment=bench"]
    command = ["bench", data, "--out", out, *QUICK, "model.hidden=9", "bench.layouts=[2x1]", *tracking]
    result = distlm(*command).ok()
    ours, *rivals = table(out)
    assert [row["method"] for row in rivals] == list(BASELINES[:-1])
    assert all(float(row["tokens_per_second"]) > 0 and float(row["peak_mib"]) > 50 for row in (ours, *rivals))
    assert (
        float(ours["sent_bytes"]) == (2 * (9 + 1) + 1) * 32 * 4
    )  # These are G, s, the target's row and the shift.
    assert "torch 2." in ours["machine"]
    assert "distlm exact" in result.out
    assert (out / "throughput.png").read_bytes().startswith(b"\x89PNG")
    assert "loss_parallel" in (out / "throughput.svg").read_text()

    measured = (out / "measurements.jsonl").read_text()
    assert "round" not in distlm(*command).ok().err
    assert (out / "measurements.jsonl").read_text() == measured
    client = MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("bench").experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    children = {run.data.params["method"]: run for run in runs if run is not parent}
    assert (len(runs), parent.info.status) == (6, "FINISHED")
    assert children["distlm exact"].data.metrics["tokens_per_second"] == float(ours["tokens_per_second"])


@pytest.mark.cluster
def test_a_point_that_runs_out_of_memory_is_recorded(tmp_path):
    # 2 million rows of 4 million weights cannot be allocated anywhere.
    huge = ["model.order=2", "model.features=1", "model.hidden=4000000", "bench.vocab_sizes=[2000000]"]
    settings = [
        *QUICK,
        *huge,
        "bench.repeats=2",
        "bench.layouts=[1x1]",
        "bench.baselines=[]",
        "tracking.enabled=false",
    ]
    assert "out of memory" in distlm("bench", "--out", tmp_path, *settings).ok().out
    (line,) = (tmp_path / "measurements.jsonl").read_text().splitlines()
    assert json.loads(line)["failure"] == table(tmp_path)[0]["failure"] == "out of memory"


@pytest.fixture
def timed(monkeypatch):
    """This stands in for the workers, and collects the points that are measured."""
    found = []
    monkeypatch.setattr(Cluster, "start_ray", lambda *_: None)
    monkeypatch.setattr(bench, "_attempt", lambda _, point, *rest: found.append(point) or measurement(10))
    return found


def quick_bench(out, *arguments):
    return distlm("bench", "--out", out, *QUICK, "bench.baselines=[]", "tracking.enabled=false", *arguments)


@pytest.mark.slow
def test_a_figure_is_not_reused_for_other_data_another_version_or_another_machine(
    timed, tmp_path, monkeypatch
):
    def prepare(seed):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        (tmp_path / "text").write_text(made_up_text(300, seed))
        distlm("prepare", tmp_path / "text", "--out", tmp_path / "data", "vocab.max_size=10").ok()

    def measured():
        timed.clear()
        quick_bench(tmp_path / "out", tmp_path / "data", "bench.layouts=[1x1]").ok()
        return len(timed)

    prepare(0)
    assert (measured(), measured()) == (1, 0)
    prepare(1)
    assert measured() == 1
    monkeypatch.setattr(probe, "__version__", "99.0")
    assert measured() == 1
    monkeypatch.setattr(probe, "local_cores", lambda: 999)
    assert (measured(), measured()) == (1, 0)


@pytest.mark.parametrize("name", ["results.csv", "measurements.jsonl", "scaling.svg", "mlflow.json"])
def test_a_users_file_is_refused_before_anything_is_measured(timed, tmp_path, name):
    (tmp_path / name).write_text("mine")
    quick_bench(tmp_path, "bench.layouts=[1x1]").refused(name, "--out")
    assert (timed, list(files(tmp_path).values())) == ([], [b"mine"])


@pytest.mark.slow
def test_a_plot_of_an_earlier_grid_does_not_stay(timed, tmp_path):
    quick_bench(tmp_path, "bench.layouts=[1x1,2x1]").ok()
    assert (tmp_path / "scaling.svg").exists()
    quick_bench(tmp_path, "bench.layouts=[1x1]").ok()
    assert not list(tmp_path.glob("scaling.*"))


@pytest.mark.slow
def test_mistakes_get_one_line(data, tmp_path):
    out = ["--out", tmp_path / "bench"]
    distlm("bench", *out, "bench.layouts=[2by1]").refused("bench.layouts", "VOCABxDATA")
    distlm("bench", *out, "bench.baselines=[jax]").refused("bench.baselines", "ddp")
    distlm("bench", data, *out, "bench.scaling=vocab").refused("bench.vocab_sizes")
    distlm("bench", data, *out, "bench.layouts=[999x1]").refused("999 shards")
    assert not (tmp_path / "bench").exists()
