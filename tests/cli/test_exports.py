"""distlm reads back whatever it exports. The tests of ARPA files cover that format."""

import numpy as np
import pytest

from distlm.data.dataset import Dataset
from distlm.model.features.given import read_vectors
from distlm.store.folder import Folder

from support import distlm, perplexity, stored_network


@pytest.mark.parametrize("format", ["model", pytest.param("mlflow", marks=pytest.mark.slow)])
def test_a_model_of_any_family_scores_the_same(models, data, tmp_path, format):
    for family, model in models.items():
        distlm("export", model, "--format", format, "--out", tmp_path / family).ok()
        assert perplexity(tmp_path / family, data) == perplexity(model, data)
    distlm("eval", tmp_path / "neural", tmp_path / "mixture", data).ok()


@pytest.mark.parametrize("format", ["word2vec", "word2vec-binary"])
@pytest.mark.parametrize(("side", "name"), [("input", "vectors"), ("output", "vectors.zst")])
def test_vectors_are_the_same(unbroken, data, tmp_path, format, side, name):
    distlm("export", unbroken, "--format", format, "--vectors", side, "--out", tmp_path / name).ok()
    network = stored_network(unbroken)
    table = (network.features.weight[:-1] if side == "input" else network.output.weight).detach()
    found = read_vectors(Folder(tmp_path / name), Dataset(Folder(data)).vocabulary(), table.shape[1])
    assert np.array_equal(found.values[1:], table[1:])
