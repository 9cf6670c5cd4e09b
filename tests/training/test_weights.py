import math

import numpy as np
import pytest

from distlm.data.batches import Batches
from distlm.data.dataset import Dataset

from support import distlm, made_up_text, manifest, perplexity, rows, status, train


@pytest.fixture(scope="module")
def small(data, tmp_path_factory):
    """Only this data set has a word twice and then another, over and over."""
    folder, words = tmp_path_factory.mktemp("small"), sorted(set(made_up_text(3).split()))[:2]
    (folder / "text.txt").write_text(f"{words[0]} {words[0]} {words[1]}\n" * 100)
    settings = [f"vocab.source={data}", "--valid", folder / "valid.txt", "split.test=0"]
    (folder / "valid.txt").write_text(f"{words[1]} {words[0]}\n" * 5)
    distlm("prepare", folder / "text.txt", "--out", folder / "data", *settings).ok()
    return folder / "data"


@pytest.mark.parametrize("seed", range(5))
def test_an_epoch_has_each_share_and_all_the_text(data, small, seed):
    weights = np.random.RandomState(seed).uniform(0.02, 1, 2) * [1, 0.05 if seed % 2 else 1]
    mixed = Dataset.at([data, small]).weighted(weights.tolist())
    batches, total = Batches(mixed.split("train", 3), 100, seed, window_blocks=4), mixed.tokens("train")
    seen = np.concatenate([batches[step].targets for step in range(1, -(-total // 100) + 1)])
    own = [Dataset.at([each]).counts() for each in (data, small)]
    wanted = (
        sum(share * counts / counts.sum() for share, counts in zip(weights, own, strict=True)) / weights.sum()
    )
    counts = np.bincount(seen, minlength=len(wanted))
    assert len(seen) == total == mixed.counts().sum()
    assert (counts >= sum(own)).all() and min(mixed.repeats) == 1
    assert counts / total == pytest.approx(wanted, abs=0.01)
    assert mixed.counts() == pytest.approx(wanted * total, abs=2)


@pytest.mark.slow
def test_a_weighted_run_reports_each_source_and_resumes_exactly(data, small, tmp_path):
    settings = [small, "train.weights=[3,1]", "train.epochs=1", "validation.max_tokens=1M"]
    whole, parts = tmp_path / "a", tmp_path / "b"
    said = train(data, whole, *settings).ok().err
    times = manifest(data)["splits"]["train"]["tokens"] / 3 / 400
    assert f"gives 25% of the examples, and is read {times:.2g} times in the run" in said
    first, second = (perplexity(whole, each, "--split", "valid") for each in (data, small))
    best = status(whole)["best"]
    assert (best["valid_perplexity_1"], best["valid_perplexity_2"]) == pytest.approx(
        (first, second), rel=1e-4
    )
    assert math.log(best["valid_perplexity"]) == pytest.approx(math.log(first**0.75 * second**0.25), rel=1e-4)

    train(data, parts, *settings, "train.max_steps=30").ok()
    train(data, parts, small, "train.weights=[1,1]").refused("train.weights", "[3.0,1.0]")
    distlm("train", "--run", parts, "parallel.threads=1", "parallel.data=1").ok()
    assert rows(parts, "loss") == rows(whole, "loss")
    train(small, tmp_path / "next", f"train.init_from={whole}", "train.epochs=1").ok()
    train(data, tmp_path / "even", *settings, "train.weights=[1,1]").ok()
    assert "[3.0,1.0]" in distlm("report", whole, tmp_path / "even", "--out", tmp_path / "out").ok().out


@pytest.mark.parametrize(
    ("weights", "cause"),
    [("[1]", "1 for 2"), ("[1,1,1]", "3 for 2"), ("[1,0]", "above 0"), ("[1,1e9]", "repeat")],
)
def test_weights_that_do_not_fit_are_refused(data, small, tmp_path, weights, cause):
    train(data, tmp_path / "run", small, f"train.weights={weights}").refused("train.weights", cause)
    assert not (tmp_path / "run").exists()
