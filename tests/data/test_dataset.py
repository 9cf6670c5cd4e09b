"""Prepared data is what its manifest says, and joined sets do not train on each other's held-out text."""

import json
import pickle
import random
import shutil
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

from distlm.data import copies, shards
from distlm.data.batches import Batches, steps_per_epoch
from distlm.data.dataset import Dataset
from distlm.data.tables import TableFile, as_parquet

from support import distlm, manifest, ngram, tensors

DRAW = random.Random(0)
LINES = [" ".join(f"w{DRAW.randrange(500)}" for _ in range(DRAW.randint(6, 60))) for _ in range(300)]


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 16)
    monkeypatch.setattr(shards, "SHARD_BLOCKS", 100)
    (tmp_path / "words").write_text("".join(f"w{number}\n" for number in range(500)))

    def prepare(name, train, test, *settings):
        text, held_out = tmp_path / f"{name}.a", tmp_path / f"{name}.b"
        text.write_text("\n".join(train))
        held_out.write_text("\n".join(test))
        settings = [f"vocab.source={tmp_path / 'words'}", "split.valid=0", *settings]
        distlm("prepare", text, "--test", held_out, "--out", tmp_path / name, *settings).ok()
        return tmp_path / name

    return prepare


def listed(batches):
    return [tuple(row) for batch in batches for row in np.column_stack(batch).tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("most_keys", [2**24, 100])
def test_joined_sets_train_as_if_they_never_had_the_copies(prepare, tmp_path, monkeypatch, most_keys):
    monkeypatch.setattr(copies, "_MOST_KEYS", most_keys)
    monkeypatch.setattr(shards, "_BLOCKS_IN_ORDER", 8)
    near = [line.rpartition(" ")[0] for line in LINES[200:250]]
    first = prepare("first", [*LINES[250:270], *LINES[:100], LINES[299]], LINES[200:250])
    second = prepare("second", [*near[:30], *LINES[100:150], *near[30:], *LINES[150:200]], LINES[250:])
    clean = prepare("clean", LINES[:200], LINES[200:])

    joined, expected = Dataset.at([first, second]), Dataset.at([clean])
    found = pickle.loads(pickle.dumps(joined.without_copies()))
    assert found.fingerprint != joined.fingerprint and found.counts().tolist() == expected.counts().tolist()
    for split in ("train", "test"):
        assert found.tokens(split) == expected.tokens(split)
        assert listed(found.split(split, 3)) == listed(expected.split(split, 3))
    batches = Batches(found.split("train", 3), 100, seed=0, window_blocks=16)
    epoch = [batches[step + 1] for step in range(steps_per_epoch(found.tokens("train"), 100))]
    assert Counter(listed(epoch)) == Counter(listed(expected.split("train", 3)))

    result = distlm("ngram", first, second, "--out", tmp_path / "model", "order=3").ok()
    assert "leaves out 71 records" in result.err
    assert tensors(tmp_path / "model") == tensors(ngram(clean, tmp_path / "peer", "order=3"))


def test_a_set_keeps_its_copies_on_request_and_nothing_else_is_no_training_text(prepare, tmp_path):
    first, second = prepare("first", LINES[:9], LINES[9:20]), prepare("second", LINES[9:20], LINES[:9])
    distlm("ngram", first, second, "--out", tmp_path / "model").refused("copy", "split.keep_copies=true")
    kept = prepare("kept", LINES[9:20], LINES[20:30], "split.keep_copies=true")
    joined = Dataset.at([first, kept])
    assert joined.without_copies().fingerprint == joined.fingerprint


def without_footers(data):
    """Store the shards as format 1 did."""
    for file in data.glob("t*.parquet"):
        file.write_bytes(as_parquet(pq.read_table(file).replace_schema_metadata(), shards.BLOCK_TOKENS))
    found = manifest(data)
    del found["hashes_in_footers"]
    (data / "manifest.json").write_text(json.dumps(found | {"format": 1}))


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_a_swapped_shard_is_noticed(prepare, tmp_path, is_old):
    data = prepare("data", LINES[:200], LINES[200:])
    if is_old:
        without_footers(data)
    model = ngram(data, tmp_path / "model", "order=2")
    distlm("eval", model, data).ok()
    for split in ("train", "test"):
        shutil.copy(data / "train-00001.parquet", data / f"{split}-00000.parquet")
    distlm("eval", model, data).refused("test-00000.parquet is not the shard")
    distlm("ngram", data, "--out", tmp_path / "other").refused("train-00000.parquet is not the shard")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_worker_reads_only_the_blocks_that_it_needs(prepare, monkeypatch, is_old):
    folder = prepare("data", LINES[:200], LINES[200:])
    if is_old:
        without_footers(folder)
    (data := Dataset.at([folder])).verify()
    tables, read = [], TableFile.read
    monkeypatch.setattr(
        TableFile, "read", lambda *call, **how: tables.append(read(*call, **how)) or tables[-1]
    )
    pickle.loads(pickle.dumps(data)).split("train", 2).read([5, 150])
    assert sum(map(len, tables)) == 4 * 16
