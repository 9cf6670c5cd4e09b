"""An n-gram model's files are mapped rather than read."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import distlm as package
from distlm.ngram.backoff import Backoff
from distlm.ngram.reader import Reader
from distlm.store import tensors

from support import distlm, made_up_text, manifest

TEXTS = made_up_text(300, seed=7).splitlines()


@pytest.fixture
def model(models, tmp_path, monkeypatch):
    """Every file of this model counts as large."""
    monkeypatch.setattr(tensors, "PIECE_BYTES", 200)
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
def test_garbage_cannot_crash_scoring_and_eval_finds_it(model, data, tmp_path, name):
    file, random = next(model.glob(f"{name}*")), np.random.RandomState(0)
    content = np.frombuffer(file.read_bytes(), np.uint8).copy()
    content[random.randint(128, len(content), 300)] = random.randint(256, size=300)
    file.write_bytes(content)
    assert np.isfinite(package.load(model).score_batch(TEXTS)).all()
    distlm("eval", model, data).refused("checksum")
    distlm("export", model, "--out", tmp_path / "copy").refused("checksum")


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
