"""Each group of parameters follows its own rule and rate, on both back ends."""

import numpy as np
import pytest
import torch

from distlm.data.examples import Examples
from distlm.step import shard as shards
from distlm.step import step as steps
from distlm.step.rules import Adam, Group, Rule
from distlm.step.schedule import Rate
from distlm.step.shard import Shard

from support import on_mesh, take_step, torch_step, train_config, whole_tables

BACK_ENDS = pytest.mark.parametrize(
    "make_step", [torch_step, lambda shard: steps.step_for(shard, 2)], ids=["torch", "compiled"]
)
IDS = np.random.RandomState(0).randint(0, 30, (64, 3))


class Normalised(Rule):
    """No part of this direction can be computed from some of the rows."""

    sees_rows = False

    def new_moments(self, value):
        return {"sum": torch.zeros_like(value)}

    def direct(self, gradient, correction, total):
        gradient.copy_(total.add_(gradient) / total.norm())


def after_a_step(make_step, data, *settings):
    """Return how far each weight has moved in a step at the rate 0.5, and the shards."""
    sizes = "model.order=3 model.features=50 model.hidden=200 train.batch_size=64"
    config = train_config(*sizes.split(), *settings)

    def work(mesh):
        shard = Shard(config, np.ones(60), mesh)
        take_step(make_step(shard), mesh, Rate(1, 0.5, 1.0), Examples(IDS[:, 1:], IDS[:, 0]))
        return shard

    before = whole_tables(on_mesh(1, 1, lambda mesh: Shard(config, np.ones(60), mesh)))
    trained = on_mesh(1, data, work, config)
    return {name: before[name] - value for name, value in whole_tables(trained).items()}, trained


@BACK_ENDS
@pytest.mark.parametrize("data", [1, 2])
def test_each_group_has_its_own_rule_moments_and_rate(monkeypatch, make_step, data):
    def groups_of(config, parameters):
        features, matrix, biases, output = parameters
        return [
            Group(Rule(), [features, biases], 3),
            Group(Normalised(), [matrix], 2),
            Group(Adam(), [output], 0.1),
        ]

    plain, _ = after_a_step(torch_step, 1, "optimizer=sgd")
    monkeypatch.setattr(shards, "groups_of", groups_of)
    moved, (shard, *_) = after_a_step(make_step, data)
    for name in ("features", "hidden.layer.bias"):
        torch.testing.assert_close(moved[name], 3 * plain[name])
    matrix = plain["hidden.layer.weight"]
    torch.testing.assert_close(moved["hidden.layer.weight"], matrix / matrix.norm())
    is_clear = plain["output"].abs() > 1e-4  # Adam's first step is the gradient's sign.
    torch.testing.assert_close(moved["output"][is_clear], 0.05 * plain["output"].sign()[is_clear])
    assert [list(each.moments) for each in shard.parameters] == [[], ["sum"], [], ["mean", "square"]]


@BACK_ENDS
@pytest.mark.parametrize(("data", "softmax"), [(1, "exact"), (2, "exact"), (1, "sampled"), (2, "sampled")])
def test_a_weight_with_two_uses_is_updated_once(make_step, data, softmax):
    settings = "model.tied=true", f"softmax={softmax}"
    halved = after_a_step(torch_step, 1, "optimizer=sgd", *settings)[0]["output"]
    moved, trained = after_a_step(make_step, data, *settings)
    is_clear = halved.abs() > 1e-4
    torch.testing.assert_close(moved["output"][is_clear], 0.5 * halved.sign()[is_clear], rtol=1e-3, atol=0)
    for shard in trained:
        table = shard.output.table
        torch.testing.assert_close(table.moments["mean"], 0.2 * halved[shard.order.words_of(table.rows)])


def test_a_dense_sum_starts_while_later_tiles_are_still_to_come(monkeypatch):
    monkeypatch.setattr(steps, "BUCKET_BYTES", 2**14)
    started = {}

    def watched(shard):
        def gradient(*arguments, tiles=shard.output._gradient):
            for tile in tiles(*arguments):
                started.setdefault(shard, []).append(shard.mesh.data.traffic.collectives)
                yield tile

        shard.output._gradient = gradient
        return torch_step(shard)

    after_a_step(watched, 2, "softmax.scratch_mib=0.002")
    assert [counts[-1] > counts[0] for counts in started.values()] == [True, True]
