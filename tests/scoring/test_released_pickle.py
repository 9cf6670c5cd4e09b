"""A pickled `distlm.Model` names modules, which later releases must therefore keep."""

import json
import pickle
from pathlib import Path

import pytest

from support import ROOT


def test_a_model_that_the_first_release_pickled_still_scores(monkeypatch):
    """The pickle holds a relative path, so that it works in any checkout."""
    monkeypatch.chdir(ROOT / "tests/formats/0.1.0")
    recorded = json.loads(Path("recorded.json").read_text())
    model = pickle.loads(Path(__file__).with_name("model-0.1.0.pickle").read_bytes())
    expected = recorded["models"]["trained/network"]["scores"]
    assert model.score_batch(recorded["sentences"]) == pytest.approx(expected, rel=1e-5)
