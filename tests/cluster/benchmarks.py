"""`make bench-cluster`: prints the cluster's figures for docs/performance.md. Run it on an idle machine."""

import os
import signal
import statistics
import time

import pytest

from hosts import QUICK_VERDICTS, Running
from support import DISTLM, ROOT, distlm, prepare_europarl, rows, shared_data, status

MLP9 = ["model=mlp9", "tracking.enabled=false"]
TWO_SHARDS = ["parallel.vocab=2", "parallel.data=1", "parallel.threads=1"]
KEPT_WHOLE = ["tokenizer=whitespace", "vocab.count_on=all"]


@pytest.fixture(scope="module")
def brown(tmp_path_factory):
    text, out = shared_data("brown"), tmp_path_factory.mktemp("data") / "brown"
    held_out = ["--valid", text / "valid.txt.gz", "--test", text / "test.txt.gz"]
    distlm("prepare", text / "train.txt.gz", *held_out, "--out", out, *KEPT_WHOLE, "vocab.min_count=4").ok()
    return out


@pytest.fixture(scope="module")
def gigabit(hosts):
    """Two hosts of one core, with Ray's own settings for giving a node up."""
    hosts.env = {name: value for name, value in hosts.env.items() if name not in QUICK_VERDICTS}
    hosts.start_head(dashboard=True)
    hosts.add("a", "b", cpus=1, prepare=lambda host: host.limit("1gbit"))
    yield hosts
    hosts.power_off()


def test_checkpoints(tmp_path):
    """What the 20 steps after a checkpoint begins take, beyond the 20 after those."""
    prepare_europarl(tmp_path / "data")
    every, saves = 40, 8
    limits = [
        f"checkpoint.every_steps={every}",
        f"train.max_steps={every * (saves + 1)}",
        "train.log_every=1",
    ]
    command = [*DISTLM, "train", tmp_path / "data", "--run", tmp_path / "run", *MLP9, *TWO_SHARDS, *limits]
    Running(command).finish(1200).ok()
    clock, half = dict(rows(tmp_path / "run", "train_seconds")), every // 2
    starts = range(every, every * saves + 1, every)
    costs = [2 * clock[start + half] - clock[start] - clock[start + every] for start in starts]
    usual = statistics.median(costs)
    print(f"\ncheckpoints cost {[round(each, 2) for each in costs]} s")
    print(f"the median is {usual:.1f} s, or {usual / 300:.2%} of 300 s")


def test_two_hosts(gigabit, brown, tmp_path):
    grid = ["bench.layouts=[2x1]", "bench.baselines=[ddp,loss_parallel]", f"ray.address={gigabit.address}"]
    print("\n" + gigabit.head.distlm("bench", brown, "--out", tmp_path, *MLP9, *grid).finish(1200).ok().out)


@pytest.mark.skipif(
    "RAW_BOOKS" not in os.environ, reason="needs RAW_BOOKS, the folder of books in results.md"
)
def test_from_raw_files_to_a_score(gigabit, tmp_path):
    """The manual's command, with a small network, loses a worker and is paused. It ends on another layout."""
    reading = "record=paragraph encoding=latin-1 tokenizer.lowercase=true vocab.max_size=50000"
    small = "model.features=48 model.cross_records=true model.ngram_rows=8227061"
    batch = "train.batch_size=131072 train.late_rows=true"
    validation = "validation.max_tokens=200000 validation.every_steps=1000000"
    script = [
        ROOT / "jobs/prepare-train.sh",
        gigabit.dashboard,
        os.environ["RAW_BOOKS"],
        tmp_path,
        "recipe=large",
    ]
    command, run = [*script, *f"{reading} {small} {batch} {validation}".split()], tmp_path / "run"

    job = Running([*command, "train.max_steps=1800"], gigabit.env)
    job.until(lambda: rows(run, "loss") and status(run)["checkpoint"], 1800)
    worker = status(run)["workers"][1]
    gigabit[worker["node"]].signal(worker["pid"], signal.SIGKILL)
    print(job.finish(3600).ok().out)
    assert (status(run)["restarts"], status(run)["layout"]["data"]) == (1, 2)
    print(Running([*command, "parallel.data=1"], gigabit.env).finish(1800).ok().out)
    assert (status(run)["state"], status(run)["layout"]["data"]) == ("finished", 1)
    print("losses:", rows(run, "loss"), "speeds:", rows(run, "tokens_per_second"))


def test_recovery(gigabit, brown, tmp_path):
    run = tmp_path / "run"
    layout = ["parallel.data=1", "parallel.max_workers=2", "train.log_every=1", "checkpoint.every_steps=50"]
    layout.append("recovery.max_restarts=9")
    driver = gigabit.head.distlm(
        "train", brown, "--run", run, *MLP9, *layout, f"ray.address={gigabit.address}"
    )

    def time_to_train_again(fault):
        driver.until(lambda: rows(run, "loss") and (now := status(run))["checkpoint"] and now["workers"])
        time.sleep(20)  # Faults are rare, so the run has long been steady when one comes.
        starts, began = driver.err.count("training for"), time.monotonic()
        fault(status(run)["workers"][1])
        driver.until(lambda: driver.err.count("training for") > starts, 300)
        resumed = status(run)["checkpoint"]["step"]
        driver.until(lambda: status(run)["step"] > resumed)
        return round(time.monotonic() - began, 1)

    def send(number):
        return lambda worker: gigabit[worker["node"]].signal(worker["pid"], number)

    print("\nkilled:", [time_to_train_again(send(signal.SIGKILL)) for _ in range(3)])
    print("frozen:", time_to_train_again(send(signal.SIGSTOP)))
    print("node lost:", time_to_train_again(lambda worker: gigabit[worker["node"]].power_off()))
