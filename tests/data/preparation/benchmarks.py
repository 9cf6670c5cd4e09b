"""`make bench-prepare` prints the figures of `prepare` for docs/performance.md. It needs an idle machine."""

import gzip
import json
import random
import re
import shutil
import statistics
import sys
import time
from array import array
from collections import Counter

import pytest

from support import DISTLM, distlm, measured, rows, shared_data

MILLION = 10**6
SAMPLED = ["model=mlp9", "softmax=sampled", "train.batch_size=1024", "tracking.enabled=false"]
ONE_WORKER = ["parallel.vocab=1", "parallel.data=1", "parallel.threads=1"]
# The command, which also prints the seconds from when Ray has started.
TIMED = """
import sys, time
from distlm.cli import main
from distlm.data.preparation.driver import Preparation

def timed(*call, execute=Preparation.execute):
    started, data = time.perf_counter(), execute(*call)
    print(f"worked for {time.perf_counter() - started}")
    return data

Preparation.execute = timed
main()
"""


@pytest.fixture(scope="module")
def europarl():
    """Its lines, a language after another."""
    files = sorted(shared_data("europarl").glob("*.gz"))
    return [
        line for file in files for line in gzip.decompress(file.read_bytes()).decode().split("\n") if line
    ]


@pytest.fixture(scope="module")
def corpus(europarl, tmp_path_factory):
    """Makes lines of random halves of Europarl's, so that few are copies. A `novel` share of words is new."""
    root = tmp_path_factory.mktemp("corpora")
    mean = sum(len(line.split()) for line in europarl) / len(europarl)
    lines = [line.split() for line in europarl]
    starts = [" ".join(words[: len(words) // 2]) for words in lines]
    ends = [" ".join(words[len(words) // 2 :]) for words in lines]

    def make(tokens, files=1, novel=0.0):
        folder = root / f"{tokens}-{files}-{novel}"
        if not folder.exists():
            folder.mkdir()
            draw, count, extra = (
                random.Random(0),
                int(tokens * (1 - novel) / mean),
                mean * novel / (1 - novel),
            )
            for number in range(files):
                with (folder / f"{number:05}.txt").open("w") as file:
                    for line in range(count * number // files, count * (number + 1) // files):
                        new = (f" n{each:08x}" for each in range(int(line * extra), int((line + 1) * extra)))
                        file.write(f"{draw.choice(starts)} {draw.choice(ends)}{''.join(new)}\n")
        return folder

    yield make
    shutil.rmtree(root)


def prepared(text, out, *settings):
    """Its tokens a second, without Ray's start."""
    shutil.rmtree(out, ignore_errors=True)
    printed, seconds, peak, _ = measured(
        [sys.executable, "-c", TIMED, "prepare", text, "--out", out, *settings]
    )
    worked = float(re.search(r"worked for (\S+)", printed)[1])
    manifest = json.loads((out / "manifest.json").read_text())
    tokens = sum(split["tokens"] - split["records"] for split in manifest["splits"].values())
    print(
        f"\n{text.name} {' '.join(settings)}: {tokens:,} tokens, V={manifest['vocab_size']:,}, "
        f"{worked:.1f} s of work, {tokens / worked:,.0f} tokens/s, {seconds:.1f} s in all, {peak:.0f} MiB"
    )
    return tokens / worked


def plain_script(text, out):
    """Its tokens a second."""
    started, counts = time.perf_counter(), Counter()
    with text.open() as lines:
        for line in lines:
            counts.update(line.split())
    ids = {word: number for number, (word, count) in enumerate(counts.most_common(), 2) if count >= 2}
    with text.open() as lines, out.open("wb") as file:
        for line in lines:
            file.write(array("i", [*[ids.get(word, 1) for word in line.split()], 0]))
    return counts.total() / (time.perf_counter() - started)


def test_speed(corpus, tmp_path):
    text = corpus(100 * MILLION)
    plain = plain_script(text / "00000.txt", tmp_path / "plain")
    for name in ("whitespace", "words"):
        rate = prepared(text, tmp_path / "data", f"tokenizer={name}")
        print(f"{rate / plain:.2f} times the plain script's {plain:,.0f} tokens/s")


@pytest.mark.parametrize(("files", "novel"), [(1, 0.0), (10_000, 0.0), (1, 0.1)])
def test_growth(corpus, tmp_path, files, novel):
    for tokens in (10 * MILLION, 100 * MILLION):
        prepared(corpus(tokens, files, novel), tmp_path / "data", "tokenizer=whitespace")


def test_ten_million_words_all_kept(corpus, tmp_path):
    prepared(corpus(100 * MILLION, 1, 0.1), tmp_path / "data", "tokenizer=whitespace", "vocab.min_count=1")


def test_training_does_not_feel_the_size(corpus, tmp_path):
    sizes, found = (10 * MILLION, 100 * MILLION), {}
    for tokens in sizes:
        prepared(corpus(tokens), tmp_path / str(tokens), "tokenizer=whitespace", "vocab.max_size=50000")
    for repeat, tokens in enumerate(sizes * 3):
        run, limits = tmp_path / f"run{repeat}", ["train.max_steps=2500", "train.log_every=10"]
        command = [*DISTLM, "train", tmp_path / str(tokens), "--run", run, *SAMPLED, *ONE_WORKER, *limits]
        _, _, peak, first = measured(command, lambda run=run: rows(run, "loss"))
        step, seconds = rows(run, "train_seconds")[-1]
        found.setdefault(tokens, []).append((first, step * 1024 / seconds, peak))
    for tokens, repeats in found.items():
        first, rate, peak = map(statistics.median, zip(*repeats, strict=True))
        print(f"{tokens:,} tokens: first row after {first:.1f} s, {rate:,.0f} tokens/s, {peak:.0f} MiB")


def test_a_sorted_corpus_is_mixed(europarl, tmp_path):
    for name, lines in {
        "sorted": europarl,
        "shuffled": random.Random(0).sample(europarl, len(europarl)),
    }.items():
        text, data, run = (tmp_path / f"{name}{suffix}" for suffix in (".txt", "", "-run"))
        text.write_text("\n".join(lines))
        settings = ["tokenizer=whitespace", "vocab.max_size=50000", "split.valid=0.02", "split.test=0"]
        distlm("prepare", text, "--out", data, *settings).ok()
        distlm("train", data, "--run", run, *SAMPLED, *ONE_WORKER, "train.epochs=1").ok()
        print(name, distlm("eval", run, data, "--split", "valid", "--json").json())
