"""These print the figures of `recipe=fast` and `--against`, on one core.

They need `lmplz` on the PATH and fastText installed. NOVELS names the prepared novels, and WIKIPEDIA a folder
of WikiExtractor's files. Models are kept in the folder MODELS, so a second run only measures.
"""

import gzip
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import kenlm
import numpy as np
import psutil
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import distlm as package
from distlm.config.schema import TokenizerConfig
from distlm.data.dataset import Dataset
from distlm.data.tokenizers import Tokenizer
from distlm.data.tokens import as_records

from support import distlm, ngram, perplexity, shared_data

pytestmark = pytest.mark.skipif(
    not ({"NOVELS", "WIKIPEDIA", "MODELS"} <= os.environ.keys() and shutil.which("lmplz")),
    reason="see the top",
)

ALONE = ["parallel.threads=1", "parallel.data=1", "tracking.enabled=false"]
SIZES = {"fast": [], "narrow": ["model.features=48", "model.hidden=64", "model.order=7"]}
WORDS_A_RECORD, TRAINED, HELD_OUT = 20, 12_000, 3000


@pytest.fixture(scope="module")
def folder():
    torch.set_num_threads(1)
    return Path(os.environ["MODELS"])


def novels(split):
    """Yield the records as tokens. lmplz reserves <unk>, so a word that no model knows stands for it."""
    data = Dataset.at([os.environ["NOVELS"]])
    words = np.array(["\n", "UNK", *data.vocabulary().words[2:].to_pylist()], object)
    for ids, _ in data.split(split, 2).records():
        yield from (line.strip() for line in " ".join(words[ids]).splitlines())


def five_gram(arpa, lines):
    if not arpa.exists():
        command = ["lmplz", "-o", "5", "-S", "2G", "--discount_fallback", "--arpa", arpa]
        subprocess.run(command, input="\n".join([*lines, ""]), text=True, check=True, capture_output=True)
    return kenlm.Model(str(arpa))


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def with_memory(load):
    """Mapped files are left out."""
    before = psutil.Process().memory_info()
    loaded, after = load(), psutil.Process().memory_info()
    return loaded, (after.rss - after.shared - before.rss + before.shared) / 2**20


def test_speed_perplexity_and_memory(folder, tmp_path):
    theirs, their_mib = with_memory(lambda: five_gram(folder / "fifty-million.arpa", novels("train")))
    tokenised = list(novels("test"))
    tokens = sum(len(line.split()) + 1 for line in tokenised)
    raw = [re.sub(r" ([,.;:!?])", r"\1", line.replace('" ', '"')).capitalize() for line in tokenised]
    their_perplexity = 10 ** (-sum(map(theirs.score, tokenised)) / tokens)
    print(f"\nKenLM: perplexity {their_perplexity:.1f}, {their_mib:.0f} MiB")
    for name, settings in SIZES.items():
        distlm(
            "train", os.environ["NOVELS"], "--run", run := folder / name, "recipe=fast", *settings, *ALONE
        ).ok()
        (first := package.load(run)).score_batch(raw)  # This loads the libraries and the kernels.
        model, private_mib = with_memory(lambda run=run: package.load(run))
        mapped_mib = sum(path.stat().st_size for path in (run / "best").rglob("ngrams-*")) / 2**20
        works = [lambda: list(map(theirs.score, tokenised)), lambda model=model: model.score_batch(raw)]
        works += [
            lambda model=model: model.score_batch(tokenised),
            lambda first=first: list(map(first.score, raw)),
        ]
        rounds = np.array([list(map(seconds, works)) for _ in range(9)])
        print(f"{name}: tokens/s of KenLM, raw, tokenised and single calls", tokens // np.median(rounds, 0))
        print("  shares of KenLM's speed", np.median(rounds[:, :1] / rounds[:, 1:], 0).round(2))
        ours = perplexity(run, os.environ["NOVELS"])
        print(f"  perplexity {ours:.1f}, {ours / their_perplexity:.3f} of KenLM's")
        print(f"  {mapped_mib:.0f} MiB mapped, and {private_mib:.0f} MiB private")
        exact = package.load(run, fast=False).perplexity_batch(raw)
        print(f"  rank correlation {spearmanr(exact, model.perplexity_batch(raw)).statistic:.4f}")

    documents = [" ".join(raw[at : at + 10]) for at in range(0, len(raw), 10)] * 30
    lines = "".join(json.dumps({"id": at, "text": text}) + "\n" for at, text in enumerate(documents))
    (file := tmp_path / "crawl.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 6))
    model = package.load(folder / "fast")
    batch = statistics.median(seconds(lambda: model.score_batch(documents)) for _ in range(3))
    for number, options in enumerate(
        [[], ["--max-perplexity", np.quantile(model.perplexity_batch(documents), 0.2)]]
    ):
        command = ["score", folder / "fast", file, "--out", tmp_path / str(number), "workers=1", *options]
        print(
            f"score --out {options}: {batch / seconds(lambda c=command: distlm(*c).ok()):.0%} of score_batch"
        )


@pytest.fixture(scope="module")
def sources():
    """Each source has records for training, and later ones that are held out. All are written alike."""

    def shared(name):
        return gzip.decompress(shared_data(name).read_bytes()).decode().splitlines()

    articles = (path.read_text() for path in sorted(Path(os.environ["WIKIPEDIA"]).rglob("wiki_*")))
    texts = {
        "Wikipedia": (line for text in articles for line in text.splitlines() if not line.startswith("<")),
        "novels": (line for at, line in enumerate(novels("train")) if at % 20 == 0 and "UNK" not in line),
        "Europarl": shared("europarl/english.txt.gz"),
        "Brown": [line for split in ("train", "valid", "test") for line in shared(f"brown/{split}.txt.gz")],
    }
    tokenizer, found = Tokenizer.configured(TokenizerConfig(lowercase=True)), {}
    for name, lines in texts.items():
        long = (
            line.replace("``", '"').replace("''", '"') for line in lines if line.count(" ") >= WORDS_A_RECORD
        )
        tokens = tokenizer(
            as_records([line for line, _ in zip(long, range(TRAINED + HELD_OUT), strict=False)])
        )
        words = np.array(tokens.words.to_pylist(), object)[tokens.indices]
        records = [" ".join(each) for each in np.split(words, np.cumsum(tokens.lengths)[:-1])]
        passages = [records[at : at + 50] for at in range(0, len(records), 50)]
        found[name] = [
            [line for at, part in enumerate(passages) if (at % 5 == 0) == held for line in part]
            for held in (0, 1)
        ]
    return found


def trained(folder, name, lines, *settings):
    (text := folder / f"{name}.txt").write_text("\n".join(lines))
    distlm(
        "prepare",
        text,
        "--out",
        data := folder / f"{name}.data",
        "split.test=0",
        "split.valid=0.02",
        *settings,
    ).ok()
    distlm("train", data, "--run", folder / name, "recipe=fast", *ALONE).ok()
    return folder / name


def differences(wanted, general, lines, file):
    file.write_text("\n".join(lines))
    rows = distlm("score", wanted, file, "--against", general, "record=line").ok().out.splitlines()
    return np.array([json.loads(row)["difference"] for row in rows])


def test_finding_a_source(folder, sources, tmp_path):
    import fasttext

    pool = [line for train, _ in sources.values() for line in train[::4]]
    held_out = [(name, line) for name, (_, rest) in sources.items() for line in rest]
    lines = [line for _, line in held_out]
    lengths = np.array([len(line.split()) + 1 for line in lines])
    general, their_general = trained(folder, "general", pool), five_gram(folder / "general.arpa", pool)
    for name, (train, _) in sources.items():
        wanted, theirs = trained(folder, name, train), five_gram(folder / f"{name}.arpa", train)
        labelled = [*(f"__label__1 {line}" for line in train), *(f"__label__0 {line}" for line in pool)]
        (tmp_path / "labelled").write_text("\n".join(random.Random(0).sample(labelled, len(labelled))))
        classifier = fasttext.train_supervised(
            str(tmp_path / "labelled"), lr=0.5, wordNgrams=2, thread=1, verbose=0
        )

        def classified(classifier=classifier):
            labels, chances = classifier.predict(lines)
            return np.array(
                [
                    p[0] if each[0] == "__label__0" else 1 - p[0]
                    for each, p in zip(labels, chances, strict=True)
                ]
            )

        def by_kenlm(theirs=theirs):
            return np.array([their_general.score(line) - theirs.score(line) for line in lines]) / lengths

        models = [package.load(each) for each in (wanted, general)]
        found = differences(wanted, general, lines, tmp_path / "lines.txt"), by_kenlm(), classified()
        errors = [1 - roc_auc_score([source != name for source, _ in held_out], each) for each in found]
        works = lambda models=models: [each.score_batch(lines) for each in models], by_kenlm, classified
        rates = [int(lengths.sum() / min(seconds(work) for _ in range(3))) for work in works]
        print(
            f"\n{name}: 1 - AUC of distlm, KenLM and fastText {np.round(errors, 4)}; tokens/s {rates}", end=""
        )


def test_the_kept_fifth_trains_a_better_model(folder, sources, tmp_path):
    """Half of Brown's training records show what is wanted. The rest are hidden in the crawl."""
    train, held_out = sources["Brown"]
    crawl = [
        *train[len(train) // 2 :],
        *(line for name in sources if name != "Brown" for line in sources[name][0]),
    ]
    wanted, general = (
        trained(folder, "example", train[: len(train) // 2]),
        trained(folder, "crawl", crawl[::5]),
    )
    ranked = np.argsort(differences(wanted, general, crawl, tmp_path / "crawl.txt"))
    (tmp_path / "held-out.txt").write_text("\n".join(held_out))
    tokens = sum(len(line.split()) for line in crawl) // 5
    for name, order in {"kept": ranked, "random": np.random.RandomState(0).permutation(len(crawl))}.items():
        count = np.cumsum([len(crawl[at].split()) for at in order]).searchsorted(tokens)
        model = trained(folder, name, [crawl[at] for at in sorted(order[:count])])
        found = distlm("eval", model, tmp_path / "held-out.txt", "--json").json()
        print(f"\n{name} fifth, {tokens:,} words: {found['bits_per_byte']:.3f} bits per byte", end="")


def test_formatting(tmp_path):
    """The limit passes 290 of 300 paragraphs as WikiText writes them."""
    data = tmp_path / "data"
    distlm(
        "prepare", shared_data("wikitext2/train.txt.gz"), "--out", data, "split.valid=0", "split.test=0"
    ).ok()
    model = package.load(ngram(data, tmp_path / "model"))
    lines = gzip.decompress(shared_data("wikitext2/test.txt.gz").read_bytes()).decode().splitlines()
    own = [line.strip() for line in lines if line.count(" ") > 100][::3][:300]
    forms = {
        "a line for each sentence": [text.replace(" . ", " .\n") for text in own],
        "ordinary spaces": [re.sub(r" @(.)@ | ([,.;:)]|'s\b|n't\b)|(\() ", r"\1\2\3", text) for text in own],
    }
    limit = sorted(before := model.perplexity_batch(own))[289]
    for name, texts in forms.items():
        after = np.array(model.perplexity_batch(texts))
        print(f"\n{name}: {(after <= limit).sum()} pass; rank correlation {spearmanr(before, after)[0]:.3f}")
