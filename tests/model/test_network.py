"""A new encoder and a new output layer need nothing but to be registered."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

import distlm as package
from distlm.data.examples import Examples
from distlm.model.encoders import ENCODERS, Encoder, keep_all
from distlm.model.softmax import OUTPUT_LAYERS, Losses, OutputLayer, Terms
from distlm.parallel.mesh import Mesh
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.step.step import step_for

from support import assert_normalised, distlm, perplexity, rows, take_step, train, train_config

TOYS = ["model.encoder=mean", "softmax.name=autograd"]


class MeanEncoder(Encoder):
    """This encoder has weights that are neither matrices nor biases: a norm, and one for each position."""

    def __init__(self, config):
        super().__init__()
        self.width, self.features = config.hidden, config.features
        self.by_position = nn.Parameter(torch.rand(config.order - 1))
        self.layers = nn.Sequential(nn.Linear(config.features, self.width), nn.LayerNorm(self.width))

    def forward(self, x, dropout=keep_all):
        assert self.training == torch.is_grad_enabled()
        return self.layers(self.by_position @ dropout("x", x).unflatten(1, (-1, self.features)))


class AutogradSoftmax(OutputLayer):
    """This is the exact softmax, written for a single vocabulary shard."""

    def plan(self, targets, contexts, key, first):
        return Terms([], [targets])

    def losses(self, states, tables, targets):
        logits = pad(states, (0, 1), value=1.0) @ tables[0].T
        return Losses(cross_entropy(logits, targets, reduction="none"), logits.logsumexp(1))

    def log_normalisers(self, states):
        return (pad(states, (0, 1), value=1.0) @ self.table.value.T).logsumexp(1)


@pytest.fixture(autouse=True)
def toys():
    ENCODERS.register("mean")(MeanEncoder)
    OUTPUT_LAYERS.register("autograd")(AutogradSoftmax)
    yield
    del ENCODERS["mean"], OUTPUT_LAYERS["autograd"]


def test_toys_train_resume_export_and_score(data, tmp_path):
    whole, paused, model = tmp_path / "whole", tmp_path / "paused", tmp_path / "model"
    train(data, whole, *TOYS).ok()
    train(data, paused, *TOYS, "train.max_steps=50").ok()
    train(data, paused, *TOYS).ok()
    losses = [loss for _, loss in rows(whole, "loss")]
    assert rows(paused, "loss") == rows(whole, "loss")
    assert sum(losses[-20:]) < 0.9 * sum(losses[:20])

    distlm("export", whole, "--out", model).ok()
    best = min(value for _, value in rows(whole, "valid_perplexity"))
    assert perplexity(model, data, "--split", "valid") == pytest.approx(best, rel=1e-5)
    assert_normalised(model, data)
    assert package.load(model).score("w0 w3") > package.load(model).score("w0 w9")


def test_the_toy_output_layer_agrees_with_the_exact_one(data, unbroken, tmp_path):
    train(data, tmp_path, "softmax.name=autograd").ok()
    assert dict(rows(tmp_path, "loss")) == pytest.approx(dict(rows(unbroken, "loss")), rel=1e-5)


class Twins(Encoder):
    """Autograd gives both weights the same memory for their gradients, and x has three dimensions."""

    def __init__(self, config):
        super().__init__()
        self.width, self.features = config.hidden, config.features
        self.a, self.b = (nn.Linear(config.features, self.width, bias=False) for _ in range(2))

    def forward(self, x, dropout):
        return dropout("x", x.unflatten(1, (-1, self.features))).sum(1) @ (self.a.weight + self.b.weight).T


def test_weights_with_equal_gradients_move_alike(monkeypatch):
    monkeypatch.setitem(ENCODERS, "twins", Twins)
    shard = Shard(train_config("model.encoder=twins", "model.order=3"), np.ones(9), Mesh.alone())
    before, step = (shard.encoder.a.weight - shard.encoder.b.weight).detach(), step_for(shard, 1)
    for at in range(1, 4):
        ids = np.random.RandomState(at).randint(9, size=(20, 3))
        take_step(step, Rate(at, 0.01, 1.0), Examples(ids[:, 1:], ids[:, 0]))
    torch.testing.assert_close(shard.encoder.a.weight - shard.encoder.b.weight, before)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda width: nn.Linear(width, width + 1), "not 4 by its width"),
        (lambda width: nn.Linear(width + 1, width), "cannot be multiplied"),
        (lambda width: nn.Linear(width, width).requires_grad_(False), "does not require a gradient"),
        (lambda width: nn.Dropout(0.5), "depends on chance"),
        (nn.BatchNorm1d, "on other examples"),
    ],
)
def test_a_plain_module_that_cannot_train_is_refused(data, tmp_path, monkeypatch, last, message):
    def faulty(config):
        encoder = MeanEncoder(config)
        encoder.layers.append(last(encoder.width))
        return encoder

    monkeypatch.setitem(ENCODERS, "faulty", faulty)
    train(data, tmp_path / "run", "model.encoder=faulty").refused("model.encoder=faulty", message)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("setting", "choice"), [("model.encoder", "highway"), ("softmax.name", "tree")])
def test_an_unknown_name_gets_the_choices(data, tmp_path, setting, choice):
    train(data, tmp_path / "run", f"{setting}=novel").refused(f"{setting}=novel", choice)
    assert not (tmp_path / "run").exists()
