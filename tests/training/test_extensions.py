"""These tests hold every extension of the model to the same promises."""

import numpy as np
import pytest
from gensim.models import KeyedVectors

import distlm as package
from distlm.runtime import connection

from support import assert_normalised, checkpoints, distlm, perplexity, rows, status, tensors, train

SPELT = "model.subwords=true model.buckets=1024"
EXTENSIONS = {
    "tied": "model.tied=true",
    "deep": "model.layers=3",
    "spelling": f"{SPELT} parallel.shard_features=true",
    "frozen": "train.init_features=lsi train.freeze_features=true parallel.shard_features=true",
    "given": "train.init_features={vectors} parallel.shard_features=true",
    "nonnegative": "model.nonnegative=true",
    "tree": "softmax=tree",
    "together": f"softmax=sampled model.tied=true model.layers=2 train.init_features=lsi {SPELT}",
}


@pytest.fixture(scope="module")
def settings_of(unbroken, tmp_path_factory):
    vectors = tmp_path_factory.mktemp("given") / "vectors"
    distlm("export", unbroken, "--format", "word2vec", "--out", vectors).ok()
    return {name: text.format(vectors=vectors).split() for name, text in EXTENSIONS.items()}


@pytest.fixture(scope="module")
def begun(data, settings_of, tmp_path_factory):
    """Return a folder with a run of each extension that two vocabulary shards took to step 80."""
    folder = tmp_path_factory.mktemp("begun")
    with connection.private_ray(2, 0):  # All the runs share one Ray.
        for name, settings in settings_of.items():
            train(data, folder / name, *settings, "parallel.vocab=2", "train.max_steps=80").ok()
    return folder


@pytest.mark.cluster
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_it_trains_on_a_mesh_and_one_worker_resumes_it(data, settings_of, begun, tmp_path, extension):
    moved, whole = begun / extension, tmp_path / "whole"
    for run in (moved, whole):
        train(data, run, *settings_of[extension]).ok()
    for key in ("loss", "valid_perplexity"):
        assert dict(rows(moved, key)) == pytest.approx(dict(rows(whole, key)), rel=1e-5)
    assert_scores_and_exports(moved, data, status(whole)["best"]["valid_perplexity"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_it_trains_resumes_scores_and_exports(data, unbroken, settings_of, tmp_path, extension):
    settings, whole, paused = settings_of[extension], tmp_path / "whole", tmp_path / "paused"
    train(data, whole, *settings).ok()
    best = status(whole)["best"]["valid_perplexity"]
    assert best != status(unbroken)["best"]["valid_perplexity"]
    assert best < rows(whole, "valid_perplexity")[0][1]

    for limit in (33, "null"):
        train(data, paused, *settings, f"train.max_steps={limit}").ok()
    assert tensors(checkpoints(paused)[-1]) == tensors(checkpoints(whole)[-1])
    assert_scores_and_exports(paused, data, best, tmp_path)


def assert_scores_and_exports(run, data, best, tmp_path):
    distlm("export", run, "--out", tmp_path / "model").ok()
    assert perplexity(tmp_path / "model", data, "--split", "valid") == pytest.approx(best, rel=1e-5)
    assert_normalised(tmp_path / "model", data)
    model = package.load(tmp_path / "model")
    texts = ["w1 w2 w3", "w9 martian"]
    assert model.score_batch(texts) == pytest.approx(list(map(model.score, texts)), abs=1e-5)
    for side in ("input", "output"):
        distlm("export", run, "--format", "word2vec", "--vectors", side, "--out", tmp_path / side).ok()
        assert np.ptp(KeyedVectors.load_word2vec_format(tmp_path / side).vectors, axis=0).all()


@pytest.mark.cluster
def test_they_combine_under_hogwild_and_on_evals_mesh(data, tmp_path):
    settings = f"softmax=tree model.tied=true model.layers=2 model.nonnegative=true {SPELT}".split()
    with connection.private_ray(2, 0):
        train(data, tmp_path / "run", *settings, "parallel=hogwild", "parallel.data=2").ok()
        found = perplexity(tmp_path / "run", data, "--split", "valid", "parallel.vocab=2")
    assert found == pytest.approx(status(tmp_path / "run")["best"]["valid_perplexity"], rel=1e-5)
    train(data, tmp_path / "more", *settings, f"train.init_from={tmp_path / 'run'}", "train.max_steps=1").ok()
    assert rows(tmp_path / "more", "loss")[0][1] < rows(tmp_path / "run", "loss")[0][1] - 0.2


@pytest.mark.slow
def test_nonnegative_features_are_and_each_lists_its_highest_words(data, tmp_path):
    train(data, tmp_path / "run", "model.nonnegative=true").ok()
    distlm("export", tmp_path / "run", "--format", "word2vec", "--out", tmp_path / "v").ok()
    vectors = KeyedVectors.load_word2vec_format(tmp_path / "v")
    assert vectors.vectors.min() == 0
    expected = [
        [vectors.index_to_key[2 + at] for at in np.argsort(-each)[:3]] for each in vectors.vectors[2:].T
    ]
    found = distlm("neighbors", tmp_path / "run", "--dimensions", "--count", 3).lines()
    assert [line.split()[1:] for line in found] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("model.layers=2 model.hidden=0", ["model.layers", "model.hidden"]),
        ("train.freeze_features=true", ["train.init_features"]),
        ("train.init_features=lsi train.freeze_features=true model.tied=true", ["model.tied"]),
        ("train.init_features=lsi model.nonnegative=true", ["negative"]),
        ("train.init_features=lsi model.features=999", ["lower model.features"]),
        ("train.init_features=lsi train.init_from={run}", ["drop one"]),
        ("train.init_features=absent.txt", ["absent.txt", "lsi"]),
        ("train.init_from={run} softmax=tree model.tied=true", ["set model.tied=false softmax=exact"]),
        ("train.init_from={run} model.nonnegative=true", ["model.nonnegative=false"]),
        ("softmax=tree parallel.vocab=555", ["more shards"]),
    ],
)
def test_nonsense_is_refused_before_the_run_starts(data, unbroken, tmp_path, settings, words):
    train(data, tmp_path / "run", *settings.format(run=unbroken).split()).refused(*words)
    assert not (tmp_path / "run").exists()
