"""`recipe=fast` must score as its own exact network does, and `--against` as two separate calls do."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distlm as package
from distlm.data.examples import Examples
from distlm.model.inference import FastNeuralModel, NeuralModel
from distlm.model.stored import StoredNetwork
from distlm.store.folder import Folder

from support import distlm, made_up_text, ngram, perplexity, tensors, train

TEXTS = [*made_up_text(60, seed=5).splitlines(), "", "strange words alone"]
FAST = ["recipe=fast", "model.hidden=32", "train.epochs=3", "parallel.threads=1", "tracking.enabled=false"]


@pytest.fixture(scope="module")
def fast(data, tmp_path_factory):
    result = distlm("train", data, "--run", run := tmp_path_factory.mktemp("fast") / "run", *FAST).ok()
    assert "core-hours" in result.err
    return run


@pytest.mark.parametrize(
    "settings", ["", "model.tied=true", "model.hidden=21 model.ngram_rows=0", "model.hidden=21"]
)
def test_look_ups_give_the_networks_logits(data, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("distlm.model.compiled.tabulated._COMMON_WEIGHTS", 5000)
    monkeypatch.setattr("distlm.model.inference._LARGEST_MEAN", math.inf)
    monkeypatch.setattr("distlm.model.inference._LARGEST_DEVIATION", math.inf)
    distlm("train", data, "--run", tmp_path, *FAST, "train.max_steps=30", *settings.split()).ok()
    stored = StoredNetwork.find(Folder(tmp_path))
    ids = np.random.RandomState(0).randint(stored.vocab_size, size=(500, 9))
    terms = NeuralModel(stored).terms(examples := Examples(ids[:, 1:] + 1, ids[:, 0]))
    expected = np.minimum(terms.log_probs + terms.log_normalisers, 0)
    np.testing.assert_allclose(FastNeuralModel(stored).log_probs(examples), expected, atol=1e-4)
    model = package.load(tmp_path)
    for bos in (True, False):
        by_token = [sum(score for score, _, _ in model.full_scores(text, bos)) for text in TEXTS]
        assert model.score_batch(TEXTS, bos) == pytest.approx(by_token, abs=1e-4)


def test_it_is_fast_without_a_flag_and_its_rows_are_mapped(fast, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXTS[0])
    quick, exact = (distlm("score", fast, text, *flag).json() for flag in ([], ["--no-fast"]))
    assert quick["approximate"] and "approximate" not in exact
    assert quick["log10_prob"] == pytest.approx(package.load(fast).score(TEXTS[0])) != exact["log10_prob"]
    distlm("export", fast, "--out", tmp_path / "model").ok()
    (piece,) = StoredNetwork(Folder(tmp_path / "model")).packed_ngrams().pieces
    assert piece.dtype == np.int8 and piece.any() and not piece.flags.writeable
    assert package.load(tmp_path / "model").score_batch(TEXTS) == package.load(fast).score_batch(TEXTS)


def test_eight_bits_cost_little_and_a_resume_has_the_floats(data, fast, tmp_path):
    best = json.loads((fast / "status.json").read_text())["best"]["valid_perplexity"]
    assert perplexity(fast, data, "--split", "valid") == pytest.approx(best, rel=2e-3)
    distlm("train", data, "--run", tmp_path, *FAST, "train.max_steps=25").ok()
    distlm("train", data, "--run", tmp_path, *FAST).ok()
    for run in (fast, tmp_path):
        distlm("export", run, "--out", tmp_path / f"export-{run.name}").ok()
    assert tensors(tmp_path / "export-run") == tensors(tmp_path / f"export-{tmp_path.name}")


@pytest.mark.cluster
def test_several_workers_rows_give_the_same_scores(data, fast, tmp_path):
    distlm("train", data, "--run", tmp_path, *FAST, "parallel.data=3", "softmax=exact").ok()
    assert len(StoredNetwork.find(Folder(tmp_path)).packed_ngrams().pieces) == 3
    assert package.load(tmp_path).score_batch(TEXTS) == pytest.approx(
        package.load(fast).score_batch(TEXTS), rel=5e-3
    )


@pytest.fixture
def corpus(tmp_path):
    pq.write_table(pa.table({"text": TEXTS, "n": range(len(TEXTS))}), tmp_path / "corpus.parquet")
    return tmp_path / "corpus.parquet"


def scores(*arguments):
    return [json.loads(line) for line in distlm("score", *arguments).ok().out.splitlines()]


def test_the_difference_is_of_the_two_models_bits(models, corpus, tmp_path):
    first, second = models["ngram"], models["neural"]
    ours, theirs = (package.load(each).score_batch(TEXTS) for each in (first, second))
    model = package.load(first)
    spelled = [sum(len(word) + 1 for word in model.tokenize(text) if word not in model) for text in TEXTS]
    sizes = [len(text.encode()) + 1 for text in TEXTS]
    expected = [
        (b - a) * math.log2(10) / size + (unknown / size) ** 3 if size > 1 else None
        for a, b, unknown, size in zip(ours, theirs, spelled, sizes, strict=True)
    ]
    assert expected[-1] == max(filter(None, expected))  # Neither model knows its words.
    assert [row["difference"] for row in scores(first, corpus, "--against", second)] == pytest.approx(
        expected
    )
    unshared = scores(first, corpus, "--against", second, "--no-share-unknown")
    assert [row["difference"] for row in unshared] == pytest.approx(expected)
    ranked = sorted((at for at, each in enumerate(expected) if each is not None), key=expected.__getitem__)
    assert expected[ranked[0]] < 0 < expected[ranked[-1]]

    def kept(name, *options):
        report = distlm(
            "score", first, corpus, "--against", second, "--out", tmp_path / name, "--json", *options
        )
        files = sorted((tmp_path / name).rglob("corpus.parquet"))
        return report.json()["parts"], [set(pq.read_table(each)["n"].to_pylist()) for each in files]

    (part,), (found,) = kept("share", "--keep", "10/61")
    assert found == set(ranked[:10]) == kept("limit", "--max-difference", part["max_difference"])[1][0]
    assert kept("thirds", "--buckets", "20,21,20")[1] == [
        set(ranked[:20]),
        set(ranked[20:41]),
        set(ranked[41:]),
    ]
    report = distlm(
        "score", first, corpus, "--against", second, "--out", tmp_path / "share", "--keep", "1/2"
    ).ok()
    assert "--max-difference" in report.out and "end of kept" in report.out


def test_mistakes(data, models, corpus, tmp_path, monkeypatch):
    first, second, out = models["ngram"], models["neural"], ["--out", tmp_path / "out"]
    distlm("score", first, second, corpus).refused("--against")
    distlm("score", first, corpus, "--against", "").refused("empty")
    assert (
        "should score" in train(data, tmp_path / "unpenalised", "model.fast=true", "train.epochs=1").ok().err
    )
    monkeypatch.setattr("distlm.model.inference._LARGEST_MEAN", 0)
    assert "scoring exactly" in distlm("score", tmp_path / "unpenalised", corpus).ok().err
    distlm("score", first, corpus, *out, "--max-difference", 0).refused("without --against")
    distlm("score", first, corpus, *out, "--against", second, "--max-perplexity", 9).refused(
        "--max-difference"
    )
    distlm("score", first, corpus, *out, "--against", second).ok()
    distlm("score", first, corpus, *out, "--against", ngram(data, tmp_path / "other", "order=2")).refused(
        "--against"
    )


def test_python_splits_lines_as_the_command_does(models, tmp_path):
    texts, model = ["\n\n".join(TEXTS[:3]), TEXTS[3] + "\r\n"], package.load(models["ngram"])
    (file := tmp_path / "pages.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    rows = scores(models["ngram"], file, "split_lines=true")
    assert model.perplexity_batch(texts, split_lines=True) == [row["perplexity"] for row in rows]
    assert model.score(texts[0], split_lines=True) == pytest.approx(sum(map(model.score, TEXTS[:3])))


def test_spaces_around_punctuation_change_no_token(models):
    model = package.load(models["ngram"])
    plain = "Ann's well-fed cat (aged 1,200.5 days) doesn't sleep, \"ever\"."
    for other in (
        "Ann 's well @-@ fed cat ( aged 1 @,@ 200 @.@ 5 days ) doesn 't sleep , \" ever \" .",
        "Ann ' s well - fed cat (aged 1,200.5 days)\ndoes n't sleep , \"ever\" .",
    ):
        assert model.tokenize(other) == model.tokenize(plain)
        assert model.score_batch([other] * 5000)[0] == model.score(other) == model.score(plain)
