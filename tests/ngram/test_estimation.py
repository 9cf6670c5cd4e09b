"""`ngram` out of core: any division of the work gives the same model, and pruning is lmplz's."""

import shutil
import subprocess
from collections import Counter

import numpy as np
import pytest

from distlm.errors import Interrupted
from distlm.ngram.estimation import estimating, plan

from support import assert_normalised, distlm, files, log_probs, made_up_text, ngram, records

COMMON = "w1 w2 w1 w2 w1 w2\n" * 2000
KINDS = [
    [],
    ["order=1"],
    ["order=2", "prune=[0,2]"],
    ["prune=[0,0,1,3]"],
    ["smoothing=katz", "prune=[0,1]"],
    ["smoothing=additive"],
    ["smoothing=interpolated"],
    ["smoothing=classes", "classes=6"],
]


def prepared(folder, text):
    (folder / "text").write_text(text)
    settings = ["vocab.min_count=1", "split.valid=0", "split.test=0", "tokenizer=whitespace"]
    (folder / "held").write_text(made_up_text(60, seed=3, words=900))
    held_out = ["--valid", folder / "held", "--test", folder / "held"]
    distlm("prepare", folder / "text", "--out", folder / "data", *settings, *held_out).ok()
    return folder / "data"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Three blocks of text, in which one record is very common."""
    return prepared(tmp_path_factory.mktemp("corpus"), made_up_text(2500, words=3000) + COMMON)


@pytest.fixture(scope="module")
def repetitive(tmp_path_factory):
    """Two blocks of text, in which that record is so common that boundaries cut through all its contexts."""
    return prepared(tmp_path_factory.mktemp("repetitive"), made_up_text(600, words=3000) + COMMON)


def with_partitions_of(monkeypatch, tokens):
    monkeypatch.setattr(plan, "_LEVEL_BYTES", 0)
    monkeypatch.setattr(plan, "_TOKEN_BYTES", 512 * 2**20 // tokens)


@pytest.mark.slow
@pytest.mark.parametrize("settings", KINDS, ids=" ".join)
def test_partitions_do_not_change_a_bit(repetitive, tmp_path, monkeypatch, settings):
    whole = ngram(repetitive, tmp_path / "whole", *settings)
    with_partitions_of(monkeypatch, 2500)
    assert files(ngram(repetitive, tmp_path / "parts", *settings)) == files(whole)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_nor_on_a_few_words_in_partitions_that_may_be_empty(tmp_path, monkeypatch, seed):
    random = np.random.RandomState(seed)
    lines = (" ".join(random.choice(list("abcd"[: 1 + seed % 4]), random.randint(1, 9))) for _ in range(40))
    data = prepared(tmp_path, "\n".join(lines))
    settings = [f"order={2 + seed}", f"prune=[0,{seed % 3}]", f"smoothing={['kneser_ney', 'katz'][seed % 2]}"]
    whole = ngram(data, tmp_path / "whole", *settings)
    assert_normalised(whole, data)
    with_partitions_of(monkeypatch, 20)
    assert files(ngram(data, tmp_path / "parts", *settings)) == files(whole)


@pytest.mark.cluster
def test_ray_workers_make_the_same_model(corpus, tmp_path):
    alone = ngram(corpus, tmp_path / "alone")
    assert files(ngram(corpus, tmp_path / "on_ray", "workers=2", "memory_mib=8")) == files(alone)


@pytest.mark.slow
def test_an_interrupted_count_goes_on(corpus, tmp_path, monkeypatch):
    unbroken, levels = ngram(corpus, tmp_path / "unbroken"), estimating._estimated_levels
    with_partitions_of(monkeypatch, 10_000)

    def interrupted(plan, smoothing, partition):
        if partition == 2:
            raise Interrupted("stopped")
        return levels(plan, smoothing, partition)

    with monkeypatch.context() as patch:
        patch.setattr(estimating, "_estimated_levels", interrupted)
        assert distlm("ngram", corpus, "--out", tmp_path / "model").code == 75
    distlm("eval", tmp_path / "model", corpus).refused("not finished", "distlm ngram")
    shutil.copytree(tmp_path / "model", tmp_path / "other")
    said = distlm("ngram", corpus, "--out", tmp_path / "model").ok().err
    assert "counting: 5 of 5 pieces were already" in said and "estimating: 2 of 5 pieces" in said
    assert files(tmp_path / "model") == files(unbroken)
    shutil.copy(next(unbroken.glob("logs.4*")), tmp_path / "other")
    other = ngram(corpus, tmp_path / "other", "order=3")  # Other settings must not reuse those pieces.
    assert files(other) == files(ngram(corpus, tmp_path / "fresh", "order=3"))


def arpa_entries(file):
    rows = (line.split("\t") for line in file.read_text().splitlines() if "\t" in line)
    return {row[1]: (float(row[0]), float(row[2]) if row[2:] else 0) for row in rows}


def exported(data, folder, *settings):
    distlm("export", ngram(data, folder, *settings), "--format", "arpa", "--out", folder / "arpa").ok()
    return arpa_entries(folder / "arpa")


@pytest.mark.parametrize("smoothing", ["kneser_ney", "katz"])
def test_pruning_keeps_the_common_ngrams_and_sums_to_one(corpus, tmp_path, smoothing):
    counts, limits = Counter(), {2: 0, 3: 1, 4: 1}
    for record in records(corpus, "train"):
        words = ["<s>", *record.split(), "</s>"]
        counts.update(" ".join(words[at : at + n]) for n in limits for at in range(len(words) - n + 1))
    found = exported(corpus, tmp_path, "order=4", "prune=[0,0,1]", f"smoothing={smoothing}")
    assert {each for each in found if " " in each} == {
        each for each, count in counts.items() if count > limits[len(each.split())]
    }
    assert_normalised(tmp_path, corpus)
    assert log_probs(tmp_path / "arpa", corpus) == pytest.approx(log_probs(tmp_path, corpus), abs=1e-4)


@pytest.mark.skipif(not shutil.which("lmplz"), reason="KenLM's lmplz is not on the path")
@pytest.mark.parametrize("limits", ["0", "0 0 1", "0 1 2 3"])
def test_the_model_is_that_of_lmplz(tmp_path, limits):
    data = prepared(tmp_path, made_up_text(2500, words=3000))
    command = ["lmplz", "-o", "4", "-S", "50M", "--prune", *limits.split(), "--text", tmp_path / "text"]
    subprocess.run([*command, "--arpa", tmp_path / "theirs"], check=True, capture_output=True)
    theirs = arpa_entries(tmp_path / "theirs")
    ours = exported(data, tmp_path / "model", "order=4", f"prune=[{limits.replace(' ', ',')}]")
    assert ours.keys() == theirs.keys()
    names = [name for name in theirs if name != "<s>"]
    np.testing.assert_allclose([ours[name] for name in names], [theirs[name] for name in names], atol=2e-3)


def test_discounts_that_cannot_be_estimated_get_one_warning(corpus, tmp_path, monkeypatch):
    assert "discounts" not in distlm("ngram", corpus, "--out", tmp_path / "fine", "order=3").ok().err
    data = prepared(tmp_path, "a b c\n" * 50)
    with_partitions_of(monkeypatch, 50)
    (warning,) = distlm("ngram", data, "--out", tmp_path / "model", "order=3").ok().err.splitlines()
    assert warning.startswith("warning: the discounts of order 1, 2, 3 cannot be estimated")
