import math
import shutil

import numpy as np
import pytest

import distlm as package

from support import (
    assert_normalised,
    checkpoints,
    distlm,
    log_probs,
    made_up_text,
    manifest,
    ngram,
    perplexity,
)


@pytest.fixture(scope="module")
def counted(data, tmp_path_factory):
    return ngram(data, tmp_path_factory.mktemp("counted"), "smoothing=additive", "order=4", "delta=0.01")


def mix(first, second, data, out, weights="fitted"):
    distlm("mix", first, second, "--fit", data, "--out", out, "--weights", weights).ok()
    return out


def test_half_is_the_mean_and_needs_nothing_else(data, unbroken, counted, tmp_path):
    parts = [shutil.copytree(each, tmp_path / each.name) for each in (checkpoints(unbroken)[-1], counted)]
    expected = np.mean([np.exp(log_probs(part, data)) for part in parts], 0)
    mixed = mix(*parts, data, tmp_path / "mixed", "half").rename(tmp_path / "moved")
    for part in parts:
        shutil.rmtree(part)
    assert np.exp(log_probs(mixed, data)) == pytest.approx(expected)
    assert not list(mixed.rglob("training.*"))


def test_the_fitted_weight_is_the_best_on_a_grid(data, unbroken, counted, tmp_path):
    first, second = (np.exp(log_probs(part, data, "valid")) for part in (unbroken, counted))
    best = max(
        np.linspace(0, 1, 501), key=lambda weight: np.log(weight * first + (1 - weight) * second).sum()
    )
    (weights,) = manifest(mix(unbroken, counted, data, tmp_path))["model"]["weights"]
    assert weights == pytest.approx([best, 1 - best], abs=0.004)


def test_more_weights_fit_better_and_every_mixture_sums_to_one(data, unbroken, counted, tmp_path):
    mixed = [mix(unbroken, counted, data, tmp_path / each, each) for each in ("half", "fitted", "binned")]
    half, fitted, binned = (perplexity(each, data, "--split", "valid") for each in mixed)
    assert half > fitted > binned
    for each in (*mixed, mix(mixed[-1], counted, data, tmp_path / "nested", "binned")):
        assert_normalised(each, data)


def test_mistakes_get_one_line(data, unbroken, counted, tmp_path):
    (tmp_path / "text").write_text(made_up_text(50))
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "other").ok()
    out = ["--out", tmp_path / "out"]
    distlm("mix", unbroken, "--fit", data, *out).refused("two models")
    distlm("mix", unbroken, counted, "--fit", data, *out, "--weights", "0.3").refused("binned")
    distlm("mix", unbroken, counted, "--fit", tmp_path / "other", *out).refused("another vocabulary")
    distlm("mix", unbroken, counted, "--fit", data, "--out", unbroken).refused("already has")
    assert not (tmp_path / "out").exists()


def test_half_and_half_needs_no_data(models, tmp_path):
    for name, word in ("first", "gull"), ("second", "tern"):
        unigrams = [f"{math.log10(0.25)}\t{each}" for each in ("<unk>", "</s>", "the", word)]
        lines = ["\\data\\", "ngram 1=5", "", "\\1-grams:", "-99\t<s>", *unigrams, "", "\\end\\", ""]
        (tmp_path / name).write_text("\n".join(lines))
    half = ["--weights", "half", "--out"]
    distlm("mix", tmp_path / "first", tmp_path / "second", *half, tmp_path / "both").ok()
    found = package.load(tmp_path / "both").next_words()
    assert 10 ** found["the"] == pytest.approx(0.25) and found["gull"] == pytest.approx(found["tern"])
    assert sum(10**each for each in found.values()) == pytest.approx(1)
    distlm("mix", models["neural"], models["ngram"], *half, tmp_path / "folders").ok()
    distlm("mix", models["neural"], tmp_path / "both", *half, tmp_path / "unlike").refused("vocab.source")
    distlm("mix", models["neural"], models["ngram"], "--out", tmp_path / "fitted").refused("--fit")
