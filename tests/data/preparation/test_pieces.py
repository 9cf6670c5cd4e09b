"""However the work is cut up, run or interrupted, the data is the same."""

import gzip
import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distlm.data import shards
from distlm.data.preparation import counting, driver, scan, splitting
from distlm.data.tokenizers import Tokenizer
from distlm.store.folder import Folder

from support import Command, distlm, files, made_up_text, manifest, records, vocabulary, wait_until

LINES = made_up_text(500, words=2000).splitlines()
LINES += [f"{line} w1" for line in LINES[::5]]  # Some of these are near copies of held-out lines.


def records_read(data):
    return manifest(data)["copies"] + sum(split["records"] for split in manifest(data)["splits"].values())


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 64)
    monkeypatch.setattr(shards, "SHARD_BLOCKS", 16)


@pytest.fixture
def small_pieces(monkeypatch):
    def shrink(piece_bytes=3000):
        monkeypatch.setattr(scan, "PIECE_BYTES", piece_bytes)
        monkeypatch.setattr(counting, "PARTITION_WORDS", 500)
        monkeypatch.setattr(splitting, "PARTITION_KEYS", 2000)
        monkeypatch.setattr("distlm.data.readers.spans.BATCH_BYTES", 500)

    return shrink


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    return tmp_path / "text.txt"


@pytest.fixture
def whole(text, tmp_path):
    distlm("prepare", text, "--out", tmp_path / "whole").ok()
    return files(tmp_path / "whole")


@pytest.fixture
def mixed(tmp_path):
    """The same lines in a folder of every format."""
    folder = tmp_path / "mixed"
    (folder / "e").mkdir(parents=True)
    (folder / "a.txt").write_text("\n".join(LINES[:200]))
    (folder / "b.jsonl.gz").write_bytes(
        gzip.compress("\n".join(json.dumps({"text": each}) for each in LINES[200:400]).encode())
    )
    pq.write_table(pa.table({"text": LINES[400:500]}), folder / "c.parquet", row_group_size=10)
    (folder / "d.csv").write_text("\n".join(["text", *LINES[500:550]]))
    for number, line in enumerate(LINES[550:]):
        (folder / f"e/{number:02}").write_text(line)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_it_agrees_with_a_counter(text, tmp_path, small_pieces, seed):
    draw = random.Random(seed)
    small_pieces(draw.randint(1000, 9000))
    least, most, on = draw.randint(1, 4), draw.choice([40, 300, 10**6]), draw.choice(["train", "all"])
    (tmp_path / "valid").write_text("\n".join(held_out := made_up_text(200, 1, 2000).splitlines()))
    settings = [f"vocab.min_count={least}", f"vocab.max_size={most}", f"vocab.count_on={on}", "split.test=0"]
    settings += ["split.keep_copies=true"]
    distlm("prepare", text, "--valid", tmp_path / "valid", "--out", tmp_path / "data", *settings).ok()

    counts = Counter(" ".join(LINES).split())
    deciding = counts + Counter(" ".join(held_out if on == "all" else []).split())
    kept = sorted(
        (word for word in deciding if deciding[word] >= least), key=lambda word: (-deciding[word], word)
    )
    kept = {word: counts[word] for word in sorted(kept[: most - 2], key=lambda word: (-counts[word], word))}
    specials = {"</s>": len(LINES), "<unk>": counts.total() - sum(kept.values())}
    assert list(vocabulary(tmp_path / "data").items()) == list((specials | kept).items())
    for split, lines in {"train": LINES, "valid": held_out}.items():
        expected = [" ".join(word if word in kept else "<unk>" for word in line.split()) for line in lines]
        assert records(tmp_path / "data", split) == expected


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.cluster)])
def test_any_files_pieces_and_workers_give_the_same_bytes(whole, mixed, tmp_path, small_pieces, workers):
    small_pieces()
    distlm("prepare", mixed, "--out", tmp_path / "data", f"workers={workers}").ok()
    assert files(tmp_path / "data") == whole and manifest(tmp_path / "data")["copies"] > 5


@pytest.mark.slow
def test_a_small_input_imports_neither_ray_nor_torch(text, tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "distlm",
        "prepare",
        "/dev/stdin",
        "--out",
        tmp_path / "data",
    ]
    done = subprocess.run(command, input=text.read_text(), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pyarrow" in imported and not {"ray", "torch"} & imported
    assert records_read(tmp_path / "data") == len(LINES)


class Crash(BaseException):
    pass


def crash_after(patch, puts):
    left, put = iter(range(puts)), Folder.put

    def counted(*call, **options):
        if next(left, None) is None:
            raise Crash
        put(*call, **options)

    patch.setattr(Folder, "put", counted)


@pytest.mark.slow
def test_it_goes_on_after_a_crash_at_any_write(whole, mixed, tmp_path, small_pieces, monkeypatch):
    small_pieces()
    out, tokenised, tokenise = tmp_path / "data", [], Tokenizer.__call__
    monkeypatch.setattr(
        Tokenizer, "__call__", lambda *call: tokenised.append(len(call[1])) or tokenise(*call)
    )
    draw, crashes = random.Random(0), 0
    while not (out / "manifest.json").exists():
        try:
            with monkeypatch.context() as patch:
                crash_after(patch, draw.randint(12, 30))
                distlm("prepare", mixed, "--out", out).ok()
        except Crash:
            crashes += 1
            distlm("train", out, "--run", tmp_path / "run").refused("not finished")
    assert crashes > 5
    assert sum(tokenised) <= len(LINES) + crashes * max(tokenised) and len(tokenised) < 20 + crashes
    assert files(out) == whole


@pytest.mark.slow
def test_work_on_other_input_is_not_taken_for_this(whole, text, tmp_path, monkeypatch):
    out, encode = tmp_path / "data", driver.encode_shard

    def failing(*arguments):
        name, _ = arguments[-1]
        if name.startswith("valid"):
            raise Crash
        return encode(*arguments)

    for content, settings in [(LINES, []), (LINES[::-1] * 2, ["vocab.min_count=5"]), (LINES[::-1], [])]:
        text.write_text("\n".join(content))
        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(driver, "encode_shard", failing)
            distlm("prepare", text, "--out", out, *settings)
    text.write_text("\n".join(LINES))
    distlm("prepare", text, "--out", out).ok()
    assert files(out) == whole


@pytest.mark.cluster
def test_a_bad_line_in_a_large_input_costs_no_finished_piece(text, tmp_path, small_pieces, monkeypatch):
    small_pieces()
    monkeypatch.setattr(driver, "SMALL_BYTES", 1000)
    text.write_bytes(text.read_bytes() + b"\ncaf\xe9\n")
    command = ["prepare", text, "--out", tmp_path / "data"]
    distlm(*command, "workers=2").refused("text.txt, line 601", "skip_bad=true")
    assert os.listdir(tmp_path / "data") == [".preparing"]
    done = distlm(*command, "skip_bad=true", "workers=1").ok()
    assert "already finished" in done.err and "skipped 1 bad record;" in done.err and "line 601" in done.err
    assert manifest(tmp_path / "data")["skipped"] == 1

    monkeypatch.delattr(driver.Preparation, "execute")
    assert distlm(*command, "skip_bad=true").ok().out == done.out


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal(tmp_path, number, monkeypatch):
    monkeypatch.undo()
    (tmp_path / "text").mkdir()
    for file in range(2000):
        (tmp_path / f"text/{file}.txt").write_text("\n".join(LINES[file % 500 :][:100]))
    command = ["prepare", tmp_path / "text", "--out", tmp_path / "data"]
    with Command(*command) as running:
        wait_until(lambda: list(tmp_path.glob("data/.preparing/pieces/reading/*.json")))
        running.process.send_signal(number)
        assert running.finish().code == (75 if number == signal.SIGTERM else -number)
    assert not (tmp_path / "data/manifest.json").exists()
    assert "already finished" in distlm(*command).ok().err
    assert records_read(tmp_path / "data") == 200_000
