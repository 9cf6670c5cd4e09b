"""Hashed n-gram rows must learn phrases within an epoch, and never the text by heart over several."""

import numpy as np
import pytest

from distlm.model.stored import StoredNetwork
from distlm.step.schedule import Schedule
from distlm.store.folder import Folder

from support import distlm, rows, train, train_config

NGRAMS = ["model.order=4", "model.hidden=32", "model.dropout=0", "model.ngram_rows=100000", "optimizer=muon"]
RATE = ["optimizer.lr=0.03", "train.patience=null"]


def prepared(folder, words):
    (folder / "text").write_text("".join(" ".join(f"w{word}" for word in line) + "\n" for line in words))
    distlm("prepare", folder / "text", "--out", folder / "data", "split.valid=0", "split.test=0").ok()
    return folder / "data"


def last_perplexity(run):
    return np.exp(np.mean([loss for _, loss in rows(run, "loss")[-15:]]))


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("noise"), np.random.RandomState(0).randint(60, size=(10, 600)))


def test_they_learn_phrases_that_a_small_network_cannot(tmp_path):
    random = np.random.RandomState(0)
    after, words = random.randint(30, size=(30, 30)), random.randint(30, size=(100, 400))
    for at in range(2, 400, 3):
        words[:, at] = after[words[:, at - 2], words[:, at - 1]]
    data = prepared(tmp_path, words)
    for name, count in ("with", 100_000), ("without", 0):
        train(data, tmp_path / name, *NGRAMS, *RATE, "train.epochs=1", f"model.ngram_rows={count}").ok()
    assert last_perplexity(tmp_path / "with") < 0.85 * last_perplexity(tmp_path / "without")


def test_random_words_are_not_learned_by_heart(noise, tmp_path):
    train(noise, tmp_path, *NGRAMS, *RATE, "train.epochs=4").ok()
    assert last_perplexity(tmp_path) > 45


@pytest.mark.slow
def test_nor_are_they_by_a_lengthened_run_or_a_warm_start(noise, tmp_path):
    train(noise, tmp_path / "run", *NGRAMS, *RATE, "train.tokens=9000").ok()
    train(noise, tmp_path / "run", *NGRAMS, *RATE, "train.tokens=13000").ok()
    train(
        noise, tmp_path / "warm", *NGRAMS, *RATE, "train.epochs=1", f"train.init_from={tmp_path / 'run'}"
    ).ok()
    assert min(last_perplexity(tmp_path / name) for name in ("run", "warm")) > 45


@pytest.mark.slow
def test_a_lengthened_run_keeps_them_until_it_takes_a_step(noise, tmp_path):
    def table():
        return StoredNetwork.find(Folder(tmp_path)).read("ngrams", 100_000, 32)

    train(noise, tmp_path, *NGRAMS, *RATE, "train.epochs=1", "train.max_steps=5").ok()
    before = table()
    train(noise, tmp_path, *NGRAMS, *RATE, "train.epochs=2", "train.max_steps=5").ok()
    assert before.any() and table().equal(before)


@pytest.mark.slow
def test_a_warm_start_may_have_another_number_of_them(noise, tmp_path):
    train(noise, source := tmp_path / "source", *NGRAMS, "train.max_steps=5").ok()
    settings = *NGRAMS, "model.ngram_rows=50", "train.max_steps=2", f"train.init_from={source}"
    assert "but the n-gram rows" in train(noise, tmp_path / "warm", *settings).ok().err


def test_untouched_rows_are_not_stored(noise, tmp_path):
    train(noise, tmp_path / "run", *NGRAMS, "train.max_steps=5").ok()
    assert sum(file.stat().st_size for file in tmp_path.rglob("*ngrams*")) < 100_000 * 32 * 4 / 10


@pytest.mark.parametrize("tokens", [3000, 2500, 400])
def test_their_rate_falls_within_each_epoch(tokens):
    schedule = Schedule(
        train_config("train.batch_size=100", f"train.tokens={tokens}", "optimizer.warmup_steps=0"), 1000
    )
    lengths = {3000: [10, 10, 10], 2500: [5, 10, 10], 400: [4]}[tokens]
    rates = [schedule.rate(step) for step in range(1, schedule.total_steps + 1)]
    expected = [1 - at / length for length in lengths for at in range(length)]
    assert [rate.epoch_lr / schedule.lr for rate in rates] == pytest.approx(expected)
    assert [rate.begins_epoch for rate in rates] == [share == 1 for share in expected]
