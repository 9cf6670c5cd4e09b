"""`make bench-extensions` prints the figures for docs/extensions.md. It needs an idle machine."""

import itertools
import math
import shutil
import statistics
import time

import numpy as np
import pytest
import yaml

import distlm as package
from distlm.data.dataset import Dataset
from distlm.data.standard import BROWN
from distlm.data.vocabulary import SPECIAL_WORDS
from distlm.scoring.loading import open_model
from distlm.store.folder import Folder
from distlm.store.model_folder import StoredModel
from distlm.store.tensors import read_piece

from support import distlm, prepare_europarl, rows, shared_data

PLAIN = {
    "defaults": ["train", {"model": "default"}, "_self_", {"choice": "seed0"}],
    "softmax": {"name": "sampled"},
    "model": {"order": 5, "features": 64, "hidden": 128},
    "train": {"batch_size": 1024, "epochs": 4, "count_floor": 6, "patience": None},
    "validation": {"max_tokens": 50_000},
    "parallel": {"vocab": 1, "data": 1, "threads": 1},
    "tracking": {"enabled": False},
}
CHOICES = {
    "exact": {"softmax": {"name": "exact"}},  # The slowest starts first.
    "seed0": {"seed": 0},
    "seed1": {"seed": 1},
    "seed2": {"seed": 2},
    "context2": {"model": {"order": 3}},
    "context8": {"model": {"order": 9}},
    "tied": {"model": {"tied": True}},
    "layers2": {"model": {"layers": 2}},
    "layers3": {"model": {"layers": 3}},
    "subwords": {"model": {"subwords": True}},
    "lsi": {"train": {"init_features": "lsi"}},
    "frozen": {"train": {"init_features": "lsi", "freeze_features": True}},
    "nonnegative": {"model": {"nonnegative": True}},
    "tree": {"softmax": {"name": "tree"}},
}
RARE = 5
ROUNDS = 5


def parameters(run):
    stored = StoredModel.find(Folder(run))
    pieces = [each for each in stored.manifest["pieces"] if each["tensor"] != "output.words"]
    return sum(read_piece(stored.folder, each).size for each in pieces)


def perplexities(run, data):
    """On validation and on test; then on the validation tokens that are a rare word, and that follow one."""
    model, counts = open_model(Folder(run)), np.append(data.counts(), RARE)
    is_rare = (counts < RARE) & (np.arange(len(counts)) >= len(SPECIAL_WORDS))
    valid, test = (data.split(name, model.order).sample(10**6) for name in ("valid", "test"))
    logs = model.log_probs(valid)
    parts = logs, model.log_probs(test), logs[is_rare[valid.targets]], logs[is_rare[valid.contexts[:, 0]]]
    return [round(math.exp(-each.mean()), 1) for each in parts]


@pytest.fixture
def data(tmp_path):
    distlm("prepare", "--corpus", "brown", shared_data("brown-nltk.zip"), "--out", tmp_path / "data").ok()
    return tmp_path / "data"


@pytest.fixture
def configs(tmp_path):
    (tmp_path / "choice").mkdir()
    for name, settings in CHOICES.items():
        (tmp_path / f"choice/{name}.yaml").write_text(f"# @package _global_\n{yaml.dump(settings)}")
    (tmp_path / "plain.yaml").write_text(yaml.dump(PLAIN))
    return ["--config-dir", tmp_path, "--config-name", "plain"]


def test_the_speed_of_each_extension(data, configs, tmp_path):
    """Short runs take turns, so that they all meet the same noise."""
    rates = {name: [] for name in CHOICES}
    for turn, name in itertools.product(range(ROUNDS), CHOICES):
        run, steps = tmp_path / f"{name}-{turn}", 12 if name == "exact" else 120
        brief = [f"train.max_steps={steps}", f"train.log_every={steps // 6}", "validation.max_tokens=1000"]
        distlm("train", data, "--run", run, *configs, f"choice={name}", *brief).ok()
        rates[name].append(statistics.median(rate for _, rate in rows(run, "tokens_per_second")))
        shutil.rmtree(run)
    print("\nchoice, tokens/s (median, slowest, fastest)")
    for name, own in rates.items():
        print(name, *(f"{each(own):,.0f}" for each in (statistics.median, min, max)))


def test_each_extension_on_brown(data, configs, tmp_path):
    sweep = tmp_path / "sweep"
    distlm("train", "-m", data, "--run", sweep, *configs, f"choice={','.join(CHOICES)}").ok()

    print("\nchoice, perplexities (valid, test, rare words, after them), parameters")
    runs = {name: sweep / f"choice={name}" for name in CHOICES}
    for name, run in runs.items():
        print(name, perplexities(run, Dataset(Folder(data))), f"{parameters(run):,}")
    for name in ("context2", "seed0", "context8"):
        near = distlm(
            "neighbors",
            runs[name],
            "Monday",
            "church",
            "said",
            "red",
            "--among",
            5000,
            "--count",
            4,
            "--json",
        )
        print(name, {word: list(its) for word, its in near.json().items()})
    splits = BROWN.splits(str(shared_data("brown-nltk.zip")))
    for name, split, infers in itertools.product(("seed0", "subwords"), ("valid", "test"), (False, True)):
        texts, model = (
            splits[split].split("\n"),
            package.load(runs[name], share_unknown=False, infer_unknown=infers),
        )
        perplexity = 10 ** (-sum(model.score_batch(texts)) / Dataset(Folder(data)).tokens(split))
        print(f"{name}, {split}, infer_unknown={infers}: {perplexity:.1f}")


def test_the_tree_on_europarl(tmp_path):
    data, settings = prepare_europarl(tmp_path / "data"), ["model=mlp9", "tracking.enabled=false"]
    grid = [
        "bench.layouts=[1x1x2]",
        "bench.softmaxes=[exact,tree]",
        "bench.batch_sizes=[256,1024]",
        "bench.baselines=[]",
    ]
    print(distlm("bench", data, "--out", tmp_path / "bench", *settings, *grid).ok().out)

    models, examples = {}, Dataset(Folder(data)).split("test", 5).sample(20_000)
    for name in ("exact", "tree"):
        once = [
            f"softmax={name}",
            "train.max_steps=10",
            "parallel.vocab=1",
            "parallel.data=1",
            "parallel.threads=1",
        ]
        distlm("train", data, "--run", tmp_path / name, *settings, *once).ok()
        models[name] = open_model(Folder(tmp_path / name))
    for name, model in [*models.items()] * 3:
        started = time.perf_counter()
        model.log_probs(examples)
        print(
            f"{name}: {examples.size / (time.perf_counter() - started):,.0f} tokens/s in scoring, on one core"
        )
