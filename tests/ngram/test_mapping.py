"""An n-gram model's files are mapped rather than read."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import distlm as package
from distlm.ngram.backoff import Backoff, Reader
from distlm.store import digests, tensors

from support import distlm, made_up_text, manifest

TEXTS = made_up_text(300, seed=7).splitlines()


@pytest.fixture
def model(models, tmp_path, monkeypatch):
    """Every file of this model counts as large."""
    monkeypatch.setattr(digests, "LARGE_BYTES", 200)
    return shutil.copytree(models["ngram"], tmp_path / "model")


def test_every_tensor_is_one_mapped_file_that_safetensors_reads(model):
    opened, mapped = package.load(model), Path("/proc/self/maps").read_text()
    arrays = opened._scorer.model.ngrams.arrays()
    assert sorted(arrays) == sorted(piece["tensor"] for piece in manifest(model)["pieces"])
    for piece in manifest(model)["pieces"]:
        assert str(model / piece["file"]) in mapped and not arrays[piece["tensor"]].flags.owndata
        stored = safetensors.numpy.load_file(model / piece["file"])[piece["tensor"]]
        np.testing.assert_array_equal(arrays[piece["tensor"]], stored)
    expected = opened.score_batch(TEXTS)
    shutil.rmtree(model)
    assert opened.score_batch(TEXTS) == expected


@pytest.mark.parametrize("kept", [0, 5, 100, -4, -1])
def test_a_file_that_is_cut_short_is_refused(model, kept):
    file = next(model.glob("logs.2*"))
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(package.UserError, match="damaged"):
        package.load(model)


@pytest.mark.parametrize("name", ["firsts.0", "firsts.1", "firsts.2", "words.1", "words.2"])
def test_garbage_is_refused_and_could_not_crash_scoring(model, data, tmp_path, name, monkeypatch):
    file, random = next(model.glob(f"{name}*")), np.random.RandomState(0)
    content = np.frombuffer(file.read_bytes(), np.uint8).copy()
    content[random.randint(128, len(content), 300)] = random.randint(256, size=300)
    file.write_bytes(content)
    with pytest.raises(package.UserError, match="checksum"):
        package.load(model)
    distlm("eval", model, data).refused("checksum")
    distlm("export", model, "--out", tmp_path / "copy").refused("checksum")
    monkeypatch.setattr(tensors, "_verify", lambda *_: None)
    assert np.isfinite(package.load(model).score_batch(TEXTS)).all()


def test_a_large_file_is_read_once_and_again_only_when_it_has_changed(model, monkeypatch):
    read, read_and_hash = [], digests._read_and_hash
    monkeypatch.setattr(digests, "_read_and_hash", lambda file: read.append(file.name) or read_and_hash(file))
    file = next(model.glob("logs.2*"))
    expected = package.load(model).score_batch(TEXTS)
    assert package.load(model).score_batch(TEXTS) == expected
    assert read.count(file.name) == 1

    before = file.stat()
    with file.open("r+b") as stream:  # This keeps the inode, the size and then the time.
        stream.seek(-4, os.SEEK_END)
        stream.write(np.float32(3.7e20).tobytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(package.UserError, match=f"{file.name} is damaged"):
        package.load(model)


def test_a_cache_that_cannot_be_written_changes_nothing(model, models, tmp_path, monkeypatch, caplog):
    expected = package.load(models["ngram"]).score_batch(TEXTS)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert package.load(model).score_batch(TEXTS) == expected
    assert not caplog.records


def test_a_weight_of_minus_zero_in_format_1_hides_no_context():
    """The words are </s>, <unk>, a and b. `a b` is a bigram, and the weight of `a` is -0."""
    arrays = {
        "keys.0": np.arange(5),
        "keys.1": np.array([3 * 5 + 2]),
        "logs.0": np.full(5, -1.5, np.float32),
        "logs.1": np.float32([-0.25]),
        "backoffs.0": np.float32([0, 0, -0.0, 0, 0]),
    }
    reader = Reader(Backoff.from_arrays(arrays))
    assert reader.step(reader.step(None, 2)[2], 3) == (-0.25, 2, None)
