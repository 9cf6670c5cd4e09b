"""A run's length may be given in tokens or in time."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from distlm.config.schema import TrainConfig, with_values
from distlm.data.dataset import Dataset
from distlm.runtime import group
from distlm.step.schedule import Schedule
from distlm.training import budget
from distlm.training.loop import ValidationSchedule
from distlm.training.worker import Worker

from support import distlm, manifest, rows, status, tensors, train, train_config

ALONE = ["parallel.threads=1", "parallel.data=1", "parallel.vocab=1"]


@pytest.mark.parametrize("seed", range(40))
def test_the_schedule_and_validation_end_where_the_run_does(seed):
    epoch, batch, tokens = np.random.RandomState(seed).randint(1, [3000, 200, 9000]).tolist()
    config = with_values(TrainConfig(), {"train.tokens": tokens, "train.batch_size": batch})
    schedule, validations = Schedule(config, epoch), ValidationSchedule(config, np.ones(9), epoch, 50)
    total, steps = schedule.total_steps, range(1, schedule.total_steps + 1)
    assert tokens <= sum(map(schedule.tokens_at, steps)) == schedule.tokens_through(total) < tokens + batch
    assert schedule.rate(total).lr > 0 == schedule.rate(total + 1).lr
    assert tokens < epoch or (total + schedule.skipped_steps) % schedule.epoch_steps == 0
    assert validations.is_at(total)
    assert sum(map(validations.is_at, steps)) == validations.count


def test_a_lengthened_run_does_not_replay_its_batches():
    short, long = (Schedule(train_config(f"train.tokens={each}"), 41_577) for each in (50_000, 60_000))
    before = set(map(short.batch_number, range(1, short.total_steps + 1)))
    assert before.isdisjoint(map(long.batch_number, range(short.total_steps + 1, long.total_steps + 1)))


@pytest.mark.slow
def test_whole_epochs_of_tokens_are_the_same_run(data, unbroken, tmp_path):
    train(data, tmp_path, f"train.tokens={2 * Dataset.at([data]).tokens('train')}", "train.epochs=50").ok()
    assert rows(tmp_path, "loss") == rows(unbroken, "loss")


@pytest.mark.slow
def test_tokens_may_rise_and_not_fall(data, tmp_path):
    train(data, tmp_path, "train.tokens=3k").ok()
    assert rows(tmp_path, "tokens")[-1] == (30, 3030) and status(tmp_path)["best"]["step"] == 30
    train(data, tmp_path, "train.tokens=2k").refused("train.tokens", "can only rise")
    train(data, tmp_path, "train.budget=1m").refused("began without train.budget")
    distlm("train", data, "--run", tmp_path, "train.tokens=12k", *ALONE).ok()
    assert 12_000 <= rows(tmp_path, "tokens")[-1][1] < 12_101
    distlm("train", data, "--run", tmp_path, "train.epochs=2", *ALONE).ok()
    assert status(tmp_path)["step"] == 2 * -(-Dataset.at([data]).tokens("train") // 101)


@pytest.fixture
def clock(monkeypatch):
    """A step takes 50 ms on this clock, and a batch of validation 200."""
    now = SimpleNamespace(seconds=0.0, start=None)

    def read():
        now.start = now.start or time.monotonic()
        return now.start + now.seconds

    def slowed(method, each):
        def run(worker, parts):
            now.seconds += each * len(parts)
            return method(worker, parts)

        return run

    monkeypatch.setattr(Worker, "train", slowed(Worker.train, 0.05))
    monkeypatch.setattr(Worker, "validate", slowed(Worker.validate, 0.2))
    for module in (budget, group):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=read, perf_counter=read))
    return now


@pytest.mark.slow
@pytest.mark.parametrize("softmax", ["softmax=exact", "softmax=sampled"])
def test_a_budget_is_measured_once_and_is_then_a_length(data, tmp_path, clock, softmax):
    run, plain = tmp_path / "run", tmp_path / "plain"
    train(data, run, softmax, "train.budget=20s", "train.max_steps=50").ok()
    tokens = yaml.safe_load((run / "config.yaml").read_text())["train"]["tokens"]
    assert manifest(run)["measured"]["tokens"] == tokens
    distlm("train", data, "--run", run, *ALONE).ok()
    assert status(run)["state"] == "finished" and 15 < clock.seconds < 20.5

    train(data, plain, softmax, f"train.tokens={tokens}").ok()
    assert rows(run, "loss") == rows(plain, "loss") and tensors(run / "best") == tensors(plain / "best")
    assert "raise train.budget" in train(data, run, softmax, "train.budget=20s").ok().err
    before = clock.seconds
    train(data, run, softmax, "train.budget=30s", "train.patience=2").ok()
    assert clock.seconds - before == pytest.approx(10, rel=0.1)


@pytest.mark.slow
def test_the_shorter_of_tokens_and_budget_ends_the_run(data, tmp_path, clock):
    assert (
        "train.tokens ends the run" in train(data, tmp_path, "train.budget=1m", "train.tokens=505").ok().err
    )
    assert status(tmp_path)["step"] == 5
    assert "already finished" in train(data, tmp_path, "train.budget=1m", "train.tokens=505").ok().err


@pytest.mark.cluster
@pytest.mark.parametrize("layout", ["parallel.vocab=2 parallel.data=2", "parallel=hogwild parallel.data=2"])
def test_a_rehearsal_on_several_workers_leaves_no_trace(data, tmp_path, layout):
    settings = ["softmax=sampled", "train.tokens=5k", *layout.split()]
    train(data, tmp_path / "timed", *settings, "train.budget=2m").ok()
    train(data, tmp_path / "plain", "softmax=sampled", "train.tokens=5k").ok()
    timed, plain = (dict(rows(tmp_path / each, "loss")) for each in ("timed", "plain"))
    assert timed == pytest.approx(plain, rel=0.2 if "hogwild" in layout else 1e-4)
