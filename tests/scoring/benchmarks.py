"""`make bench-score` prints the scoring figures for docs/performance.md. It needs an idle machine."""

import os
import re
import statistics
import time
from functools import partial
from pathlib import Path

import kenlm
import numpy as np
import pyarrow as pa
import pytest
import torch
from pyctcdecode import build_ctcdecoder

import distlm as package
from distlm.data.standard import BROWN
from distlm.studies.probe import kernel_rate

from support import LABELS, distlm, emissions, shared_data, stored_network

RECIPE = ["recipe=brown_mlp9", "softmax=sampled", "tracking.enabled=false", "validation.max_tokens=20000"]
ONE_CORE = ["parallel.vocab=1", "parallel.data=1", "parallel.threads=1"]
PENALTY, WORDS, HIDDEN, ROUNDS = 0.3, 17_906, 100, 15


def seconds_for(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ranks(values):
    return np.argsort(np.argsort(values))


def report(unit, baseline, works):
    """Time each (size, work) in turns, and print its median rate beside the baseline's."""
    rounds = [[size / seconds_for(work) for size, work in works.values()] for _ in range(ROUNDS)]
    rates = dict(zip(works, zip(*rounds, strict=True), strict=True))
    print()
    for name, own in rates.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(own, rates[baseline], strict=True))
        print(
            f"{name}: {statistics.median(own):,.1f} {unit}/s, {ratio:.3f} of {baseline} (first {own[0]:,.1f})"
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """MODELS may name a folder that an earlier run has filled."""
    folder = Path(os.environ.get("MODELS") or tmp_path_factory.mktemp("models"))
    if not (folder / "kn5.arpa").exists():
        distlm("prepare", "--corpus", "brown", shared_data("brown-nltk.zip"), "--out", folder / "data").ok()
        settings = [*RECIPE, *ONE_CORE, f"softmax.normalizer_penalty={PENALTY}"]
        distlm("train", folder / "data", "--run", folder / "net", *settings).ok()
        print(distlm("eval", folder / "net", folder / "data").ok().out)
        distlm("ngram", folder / "data", "--out", folder / "kn5").ok()
        distlm("export", folder / "kn5", "--format", "arpa", "--out", folder / "kn5.arpa").ok()
    pa.set_cpu_count(1)
    return folder


@pytest.fixture(scope="module")
def texts():
    return BROWN.splits(str(shared_data("brown-nltk.zip")))["test"].strip().split("\n")


@pytest.fixture
def theirs(folder):
    return kenlm.Model(str(folder / "kn5.arpa"))


def loaded(folder):
    paths = {"Kneser-Ney": ("kn5", False), "fast": ("net", True), "exact": ("net", False)}
    return {name: package.load(folder / path, fast=fast) for name, (path, fast) in paths.items()}


def test_records(folder, texts, theirs):
    tokens, works = sum(len(each.split()) + 1 for each in texts), {}
    works["KenLM"] = tokens, lambda: list(map(theirs.score, texts))
    for name, model in (models := loaded(folder)).items():
        own = texts[:60] if name == "exact" else texts
        size = sum(len(each.split()) + 1 for each in own)
        works[f"{name}, a batch"] = size, partial(model.score_batch, own)
        works[f"{name}, a call a record"] = size, lambda model=model, own=own: list(map(model.score, own))
    report("tokens", "KenLM", works)
    print(f"the limit of exact scoring: {kernel_rate(1) / (2 * WORDS * HIDDEN):,.0f} tokens/s")
    found = [ranks(models[name].perplexity_batch(texts)) for name in ("exact", "fast")]
    print(f"rank correlation {np.corrcoef(found)[0, 1]:.4f}")


def test_words(folder, texts, theirs):
    def walk(model, new_state, records):
        before, after, score = new_state(), new_state(), model.BaseScore
        for words in records:
            model.BeginSentenceWrite(before)
            for word in words:
                score(before, word, after)
                before, after = after, before

    def work(model, new_state, parts):
        """Each round takes other text, because a network remembers what it has computed."""
        return sum(map(len, parts[0])), lambda: walk(model, new_state, parts.pop())

    words = [word for each in texts for word in each.split()]
    records = [words[at : at + 50] for at in range(0, len(words) - 50, 50)]
    sizes = {"Kneser-Ney": len(records) // ROUNDS, "fast": 30, "exact": 4}
    works = {}
    for name, model in {"KenLM": theirs, **loaded(folder)}.items():
        size = sizes.get(name, sizes["Kneser-Ney"])
        parts = [records[at * size : (at + 1) * size] for at in range(ROUNDS)]
        works[name] = work(model, kenlm.State if model is theirs else package.State, parts)
    report("words", "KenLM", works)


def test_next_words(folder, texts):
    model, network = package.load(folder / "net"), stored_network(folder / "net")
    starts, context = [" ".join(each.split()[:8]) for each in texts[:60]], torch.tensor([[5, 4, 3, 2]])
    works = {
        "the forward pass": (
            len(starts),
            torch.no_grad()(lambda: [network(context).log_softmax(1) for _ in starts]),
        )
    }
    works["next_words"] = len(starts), lambda: [model.next_words(each, top=10) for each in starts]
    report("calls", "the forward pass", works)


def test_pyctcdecode(folder, texts):
    sentences = [" ".join(re.findall(r"\b[a-z]+\b", each)[:20]) for each in texts if len(each) > 200]
    decoders = {"KenLM": build_ctcdecoder(LABELS, str(folder / "kn5.arpa"))}
    decoders |= {name: model.for_pyctcdecode(LABELS) for name, model in loaded(folder).items()}
    heard = {name: [] for name in decoders}

    def decode(name, count=3):
        """Each round takes other utterances."""
        for at in range(len(heard[name]), len(heard[name]) + count):
            heard[name].append(decoders[name].decode(emissions(sentences[at], at, noise=2.8)))

    report("utterances", "KenLM", {name: (3, partial(decode, name)) for name in decoders})
    assert heard["Kneser-Ney"] == heard["KenLM"]
