"""The manual's encoder lives outside distlm, and is found through the environment or an entry point."""

import json
import os

import numpy as np
import pytest

import distlm as package
from distlm.parallel.mesh import Mesh
from distlm.step.compiled import can_compile
from distlm.step.shard import Shard

from support import Command, assert_normalised, distlm, perplexity, rows, train, train_config

RESIDUAL = ["model.encoder=residual", "model.layers=2"]


def test_the_example_is_short_compiled_and_scores(plugin, data, tmp_path):
    assert len((plugin / "residual.py").read_text().splitlines()) < 30
    assert can_compile(Shard(train_config(*RESIDUAL), np.ones(9), Mesh.alone()))
    train(data, tmp_path / "run", *RESIDUAL).ok()
    losses = [loss for _, loss in rows(tmp_path / "run", "loss")]
    assert sum(losses[-20:]) < 0.9 * sum(losses[:20])
    distlm("export", tmp_path / "run", "--out", tmp_path / "model").ok()
    assert_normalised(tmp_path / "model", data)
    assert package.load(tmp_path / "model").score("w0 w3") > package.load(tmp_path / "model").score("w0 w9")


@pytest.mark.cluster
def test_two_workers_train_it_as_one_does(plugin, data, tmp_path):
    train(data, tmp_path / "one", *RESIDUAL).ok()
    train(data, tmp_path / "two", *RESIDUAL, "parallel.data=2").ok()
    assert dict(rows(tmp_path / "two", "loss")) == pytest.approx(
        dict(rows(tmp_path / "one", "loss")), rel=1e-4
    )


@pytest.mark.slow
def test_a_stored_model_imports_nothing_and_an_entry_point_needs_no_variable(plugin, data, tmp_path):
    """The module is on the path and has the encoder's own name, which must not be enough."""
    train(data, tmp_path, *RESIDUAL).ok()
    without = {name: value for name, value in os.environ.items() if name != "DISTLM_PLUGINS"}

    def evaluated():
        with Command("eval", tmp_path, data, "--json", env=without) as command:
            return command.finish()

    evaluated().refused("model.encoder=residual", "DISTLM_PLUGINS")
    (about := plugin / "mine-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[distlm.plugins]\nmine = residual\n")
    assert json.loads(evaluated().ok().out)["perplexity"] == pytest.approx(perplexity(tmp_path, data))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "plugin faulty cannot be imported (ModuleNotFoundError"),
        ("1 + ''", "plugin faulty cannot be imported (TypeError"),
        ("import distlm; distlm.register_encoder('tanh')(distlm.Encoder)", "tanh is taken by distlm"),
    ],
)
def test_a_faulty_plugin_is_named_whatever_the_encoder(plugin, data, tmp_path, monkeypatch, code, message):
    if code:
        (plugin / "faulty.py").write_text(code)
    monkeypatch.setenv("DISTLM_PLUGINS", "residual,faulty")
    train(data, tmp_path / "run").refused(message)
    assert not (tmp_path / "run").exists()
