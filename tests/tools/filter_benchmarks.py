"""These print the figures of docs/filtering.md. They need an idle machine, and `lmplz` on the PATH."""

import gzip
import json
import math
import shutil
import statistics
import subprocess
import time

import kenlm
import pytest

from support import DISTLM, distlm, measured, shared_data

RECORDS, SHARE, ROUNDS = 2000, "1/5", 3


def lines_of(path):
    return [line.strip() for line in gzip.decompress(path.read_bytes()).decode().split("\n") if line.strip()]


@pytest.fixture(scope="module")
def wiki(tmp_path_factory):
    """A Kneser-Ney 5-gram of WikiText-2's training split, with every word kept."""
    folder = tmp_path_factory.mktemp("wiki")
    text = "\n".join(lines_of(shared_data("wikitext2/train.txt.gz"))) + "\n"
    (folder / "train.txt").write_text(text.replace("<unk>", "UNK"))  # lmplz reserves <unk>.
    every_word = ["tokenizer=whitespace", "vocab.min_count=1", "split.valid=0", "split.test=0"]
    distlm("prepare", folder / "train.txt", "--out", folder / "data", *every_word, "workers=1").ok()
    distlm("ngram", folder / "data", "--out", folder / "model").ok()
    return folder


def test_what_is_kept_beside_kenlm(wiki, tmp_path):
    if not shutil.which("lmplz"):
        pytest.skip("needs KenLM's lmplz on the PATH")
    arpa = tmp_path / "kenlm.arpa"
    lmplz = ["lmplz", "-o", "5", "-S", "500M", "-T", tmp_path, "--text", wiki / "train.txt", "--arpa", arpa]
    subprocess.run(lmplz, check=True, capture_output=True)
    paths = {name: shared_data(f"{name}/test.txt.gz") for name in ("wikitext2", "brown")}
    paths |= {path.name.split(".")[0]: path for path in sorted(shared_data("europarl").iterdir())}
    rows = [
        {"source": name, "n": at, "text": text.replace("<unk>", "UNK")}
        for name, path in paths.items()
        for at, text in enumerate(lines_of(path)[:RECORDS])
    ]
    (tmp_path / "mixed.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    theirs = kenlm.Model(str(arpa))
    ranked = sorted(rows, key=lambda row: theirs.perplexity(row["text"]))
    last = theirs.perplexity(ranked[math.ceil(len(rows) / 5) - 1]["text"])
    kept = {"KenLM": {(row["source"], row["n"]) for row in rows if theirs.perplexity(row["text"]) <= last}}
    print(f"\nKenLM keeps {len(kept['KenLM'])} of {len(rows)}, up to {last}")
    distlm("prepare", wiki / "train.txt", "--out", tmp_path / "data", "workers=1").ok()
    distlm("ngram", tmp_path / "data", "--out", tmp_path / "model").ok()
    for name, (model, *options) in {
        "KenLM's file": [arpa, "--no-share-unknown"],
        "KenLM's settings": [wiki / "model", "--no-share-unknown"],
        "defaults": [tmp_path / "model"],
    }.items():
        out = tmp_path / name
        print(
            distlm("score", model, tmp_path / "mixed.jsonl", "--out", out, "--keep", SHARE, *options).ok().out
        )
        found = map(json.loads, (out / "mixed.jsonl").read_bytes().splitlines())
        kept[name] = {(row["source"], row["n"]) for row in found}
        print(f"{name}: {len(kept[name] & kept['KenLM'])} of {len(kept[name])} are KenLM's too")
    print("source", *kept, sep=" | ")
    for source in paths:
        print(source, *(sum(name == source for name, _ in each) for each in kept.values()), sep=" | ")
    assert len(kept["KenLM's file"] ^ kept["KenLM"]) <= 2


@pytest.mark.parametrize(
    "options", [["workers=1"], ["workers=2"], ["workers=1", "--keep", "0.3"]], ids=" ".join
)
def test_small_files(wiki, tmp_path, options):
    lines = lines_of(shared_data("europarl/english.txt.gz"))
    for name, size in (("one", len(lines)), ("small", 10)):
        (tmp_path / name).mkdir()
        for first in range(0, len(lines), size):
            (tmp_path / name / f"{first}.txt").write_text("\n".join(lines[first : first + size]))
        seconds = []
        for turn in range(ROUNDS):
            command = [*DISTLM, "score", wiki / "model", tmp_path / name, "--out", tmp_path / f"{name}{turn}"]
            started = time.perf_counter()
            said = subprocess.run([*command, *options], check=True, capture_output=True, text=True).stdout
            seconds.append(time.perf_counter() - started)
        print(f"\n{options} {statistics.median(seconds):.1f} s: {said.splitlines()[0]}")


def test_a_pipe_line_by_line(wiki):
    lines, waits = lines_of(shared_data("europarl/english.txt.gz"))[:2000], []
    ends = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([*DISTLM, "score", wiki / "model"], **ends) as process:
        for line in lines:
            started = time.perf_counter()
            print(line, file=process.stdin)
            assert "perplexity" in process.stdout.readline()
            waits.append(time.perf_counter() - started)
    print(f"\nan answer takes {1000 * statistics.median(waits):.2f} ms")


@pytest.mark.parametrize("copies", [1, 8])
def test_the_cost_of_ranking(wiki, tmp_path, copies):
    lines = lines_of(shared_data("europarl/english.txt.gz"))
    words = " ".join(lines).split()
    text = "".join(" ".join(words[at : at + 2]) + "\n" for at in range(len(words)))
    (tmp_path / "in.txt").write_text(text * copies)
    for options in (["--max-perplexity", 1000], ["--keep", 0.3]):
        command = [
            *DISTLM,
            "score",
            wiki / "model",
            tmp_path / "in.txt",
            "--out",
            tmp_path / options[0],
            "workers=1",
        ]
        said, seconds, peak, _ = measured([*command, *options])
        notes = sum(path.stat().st_size for path in (tmp_path / options[0]).glob(".scored/*/*"))
        print(
            f"\n{options}: {seconds:.1f} s, {peak:.0f} MiB, {notes:,} bytes of notes; {said.splitlines()[0]}"
        )
