"""`import distlm`."""

import gc
import itertools
import json
import math
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import distlm as package
from distlm.model.inference import _distinct
from distlm.scoring import handle
from distlm.store.manifests import checksum

from support import SMALL, distlm, files, made_up_text, manifest, rows, status, stored_network, vocabulary

TEXTS = [*made_up_text(40, seed=7).splitlines(), "", "w1 martian w2", "martian"]
EDGES = list(itertools.product([True, False], repeat=2))


@pytest.mark.parametrize("source", ["folder", "arpa"])
def test_an_ngram_model_answers_as_kenlm_does(models, source, tmp_path):
    kenlm = pytest.importorskip("kenlm")
    distlm("export", models["ngram"], "--format", "arpa", "--out", tmp_path / "arpa").ok()
    theirs = kenlm.Model(str(tmp_path / "arpa"))
    ours = package.load(models["ngram"] if source == "folder" else tmp_path / "arpa", share_unknown=False)
    assert ours.order == theirs.order
    for word in ("w1", b"w1", "martian", "<s>", "</s>", "<unk>", "", "w1 w2"):
        assert (word in ours) == (word in theirs)
    for text, (bos, eos) in itertools.product(TEXTS, EDGES):
        assert ours.score(text, bos=bos, eos=eos) == pytest.approx(theirs.score(text, bos, eos), rel=1e-5)
        expected = [
            (pytest.approx(log, rel=1e-5), *rest) for log, *rest in theirs.full_scores(text, bos, eos)
        ]
        assert list(ours.full_scores(text, bos, eos)) == expected
    assert ours.perplexity_batch(TEXTS) == pytest.approx(list(map(theirs.perplexity, TEXTS)), rel=1e-5)


def test_a_network_gives_the_plain_networks_probabilities(data, unbroken):
    model, network, words = package.load(unbroken), stored_network(unbroken), list(vocabulary(data))
    logs = network(torch.tensor([[words.index("w2"), words.index("w1")]])).log_softmax(1)[0] / math.log(10)
    found = model.next_words("w3 w1 w2")
    assert found == pytest.approx(dict(zip(words, logs.tolist(), strict=True)), rel=1e-5)
    assert list(found.values()) == sorted(found.values(), reverse=True)
    assert list(model.next_words("w1 w2", top=3)) == list(found)[:3]
    share = math.log10(vocabulary(data)["<unk>"])
    assert list(model.full_scores("w1 w2 martian"))[2] == (pytest.approx(found["<unk>"] - share), 3, True)
    assert [length for _, length, _ in model.full_scores("w1 w2 w3")] == [2, 3, 3, 3]
    assert [length for _, length, _ in model.full_scores("w1 w2 w3", bos=False)] == [1, 2, 3, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("bos", "eos"), EDGES)
def test_every_call_agrees_and_sums_to_one(any_model, bos, eos):
    model = package.load(any_model)
    together = model.score_batch(iter(TEXTS), bos, eos)
    assert together == pytest.approx([model.score(text, bos, eos) for text in TEXTS], rel=1e-6)
    assert together == pytest.approx(
        [sum(each[0] for each in model.full_scores(text, bos, eos)) for text in TEXTS]
    )
    for start in ("", "w1", "w3 w1 w2 w1 w1 w2"):
        following = model.next_words(start, bos)
        assert sum(10**each for each in following.values()) == pytest.approx(1, abs=1e-5)
        step = model.score(f"{start} w1", bos, False) - model.score(start, bos, False)
        assert step == pytest.approx(following["w1"], rel=1e-5)
    assert model.score_batch([]) == []


def test_junk_ranks_last_unless_unknown_words_may_pay(any_model, tmp_path):
    prose, junk = made_up_text(40, seed=7).replace("\n", " "), ["xq zzv kjw qpf " * 5, "жук мир дом сад " * 5]
    shared, plain = package.load(any_model), package.load(any_model, share_unknown=False)
    assert min(shared.perplexity_batch(junk)) > 10 * shared.perplexity(prose)
    assert max(plain.perplexity_batch(junk)) < plain.perplexity(prose)


def test_an_arpa_file_without_counts_shares_its_unknown_word_too(models, tmp_path):
    distlm("export", models["ngram"], "--format", "arpa", "--out", tmp_path / "arpa").ok()
    model = package.load(tmp_path / "arpa")
    assert model.perplexity("xq zzv kjw qpf") > model.perplexity(made_up_text(40, seed=7))


def test_mistakes_are_python_errors(unbroken, tmp_path):
    model = package.load(unbroken)
    with pytest.raises(TypeError, match="list of texts"):
        model.score_batch("w1 w2")
    with pytest.raises(TypeError, match="NoneType"):
        model.score(None)
    with pytest.raises(package.UserError, match="Unicode"):
        model.score("\udce9")
    with pytest.raises(package.UserError, match="does not exist"):
        package.load(tmp_path / "absent")


_POOL = """
import multiprocessing, sys, distlm, numpy, torch
from concurrent.futures import ProcessPoolExecutor
model, texts = distlm.load(sys.argv[1]), ["w1 w2 w3 " * 2000, "w2"]
torch.set_num_threads(2)
torch.ones(10**6).exp()
for method in ("fork", "spawn"):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert numpy.allclose(list(pool.map(model.score, texts)), model.score_batch(texts))
assert not {"ray", "mlflow", "hydra"} & set(sys.modules)
"""


@pytest.mark.slow
def test_a_model_goes_to_a_pool_and_imports_no_ray_or_mlflow(models):
    subprocess.run([sys.executable, "-c", _POOL, models["mixture"]], check=True, timeout=120)


def test_a_copy_of_a_model_that_has_been_replaced_says_so(models, tmp_path):
    sent = pickle.dumps(package.load(shutil.copytree(models["ngram"], tmp_path / "model")))
    shutil.rmtree(tmp_path / "model")
    shutil.copytree(models["mixture"], tmp_path / "model")
    for _ in range(2):  # until this process has forgotten it, as another would never have known it
        package.load(models["ngram"])
    with pytest.raises(package.UserError, match="has changed"):
        pickle.loads(sent).score("w1")


@pytest.mark.slow
def test_preparing_and_training_are_the_commands(data, unbroken, tmp_path):
    settings = ["split.valid=0.1", "split.test=0.1", "vocab.min_count=20"]
    found = package.prepare(data.parent / "text.txt", tmp_path / "data", *settings)
    assert files(tmp_path / "data") == files(data)
    assert found["splits"]["test"]["tokens"] == manifest(data)["splits"]["test"]["tokens"]
    assert package.train([tmp_path / "data"], tmp_path / "run", *SMALL) == status(tmp_path / "run")
    assert rows(tmp_path / "run", "loss") == rows(unbroken, "loss")
    with pytest.raises(package.UserError, match=r"model\.hidden"):
        package.train(data, tmp_path / "other", "model.hiden=3")
    with pytest.raises(package.UserError, match="no input"):
        package.prepare([], tmp_path / "other")


def test_contexts_too_long_for_one_key_are_told_apart():
    contexts = np.random.RandomState(0).choice([0, 1, 2**30], (500, 6))
    distinct, which = _distinct(contexts)
    assert (distinct[which] == contexts).all()
    assert len(distinct) == len(np.unique(contexts, axis=0))


def rewritten(model, /, **changes):
    content = manifest(model) | changes
    del content["sha256"]
    (model / "manifest.json").write_text(json.dumps(content | {"sha256": checksum(content)}))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model: rewritten(model, format=99), ["newer distlm"]),
        (lambda model: rewritten(model, family="transformer"), ["newer distlm"]),
        (lambda model: rewritten(model, model={"heads": 8}), ["can read"]),
        (lambda model: rewritten(model, pieces=[]), ["damaged"]),
        (lambda model: (model / "manifest.json").write_text('{"name": "an app"}'), ["not a distlm model"]),
        (lambda model: (model / "manifest.json").write_text("{"), ["damaged"]),
        (lambda model: (model / "vocabulary.parquet").write_text(""), ["vocabulary.parquet", "damaged"]),
        (lambda model: next(model.rglob("*.safetensors")).write_bytes(pickle.dumps(print)), ["damaged"]),
    ],
)
def test_a_spoilt_model_gets_one_line(unbroken, tmp_path, spoil, words):
    spoil(shutil.copytree(unbroken / "best", tmp_path / "model"))
    distlm("generate", tmp_path / "model").refused(*words)


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save(Trap(), tmp_path / "model.pt")
    distlm("generate", tmp_path / "model.pt").refused("model.pt", "not a model")
    assert not (tmp_path / "sprung").exists()


def test_a_worker_reads_each_of_several_models_once(models, monkeypatch):
    copies = [pickle.dumps(package.load(each)) for each in models.values()]
    gc.collect()
    honest, read = handle.Handle._read, []
    monkeypatch.setattr(handle.Handle, "_read", lambda *each: read.append(each) or honest(*each))
    monkeypatch.setattr(handle.os, "getpid", lambda: -1)
    for copy in copies * 3:
        pickle.loads(copy).score("w1")
    assert len(read) == len(models)


def test_a_batch_may_be_a_column_with_nulls(models):
    model, texts = package.load(models["ngram"]), ["w1 w2", None, "", "\ufeffw3"]
    expected = [math.nan if text is None else model.score(text) for text in texts]
    columns = [
        texts,
        [*texts[:1], pd.NA, b"", "w3"],
        np.array(texts),
        pa.chunked_array([texts[:1], [], texts[1:]]),
    ]
    columns += [pa.array(texts, kind) for kind in (pa.string(), pa.string_view(), pa.binary())]
    columns += [pd.Series(texts, [3, 1, 2, 0], kind) for kind in (object, "string", "category")]
    for column in columns:
        assert model.score_batch(column) == pytest.approx(expected, nan_ok=True)
    assert np.isnan(model.perplexity_batch(pa.nulls(2))).all() and model.score_batch(pd.Series([])) == []
    for other in (pa.array([1]), pd.Series([1.5]), pd.DataFrame({"text": texts}), [["w1"]], [7]):
        with pytest.raises(TypeError):
            model.score_batch(other)
