"""Each group of parameters follows its own rule and rate, on both back ends."""

import numpy as np
import pytest
import torch

from distlm.data.examples import Examples
from distlm.step import rules
from distlm.step import step as steps
from distlm.step.schedule import Rate
from distlm.step.shard import Shard

from support import on_mesh, take_step, torch_step, train_config, whole_tables

BACK_ENDS = pytest.mark.parametrize(
    "make_step", [torch_step, lambda shard: steps.step_for(shard, 2)], ids=["torch", "compiled"]
)
IDS = np.random.RandomState(0).randint(0, 30, (64, 3))


def after_a_step(make_step, data, *settings):
    """Return how far each weight has moved in a step at the rate 0.5, and the shards."""
    sizes = "model.order=3 model.features=50 model.hidden=200 train.batch_size=64"
    config = train_config(*sizes.split(), *settings)

    def work(mesh):
        shard = Shard(config, np.ones(60), mesh)
        take_step(make_step(shard), Rate(1, 0.5, 1.0), Examples(IDS[:, 1:], IDS[:, 0]))
        return shard

    before = whole_tables(on_mesh(1, 1, lambda mesh: Shard(config, np.ones(60), mesh)))
    trained = on_mesh(1, data, work, config)
    return {name: before[name] - value for name, value in whole_tables(trained).items()}, trained


@BACK_ENDS
@pytest.mark.parametrize("data", [1, 2])
def test_under_muon_each_group_has_its_own_rule_moments_and_rate(make_step, data):
    halved, _ = after_a_step(torch_step, 1, "optimizer=sgd")
    moved, (shard, *_) = after_a_step(make_step, data, "optimizer=muon")
    for name in ("features", "output"):
        gradient = halved[name].double()
        is_clear = (size := gradient.square().mean(1, keepdim=True).sqrt())[:, 0] > 1e-4
        expected = 0.5 * rules._TABLE_SCALE * gradient / size
        torch.testing.assert_close(moved[name][is_clear], expected[is_clear].float(), rtol=1e-3, atol=1e-3)

    biases = halved["hidden.layer.bias"]
    is_clear = biases.abs() > 1e-4  # Adam's first step is the gradient's sign.
    expected = 0.5 * rules._ADAM_SCALE * biases.sign()
    torch.testing.assert_close(moved["hidden.layer.bias"][is_clear], expected[is_clear], rtol=1e-3, atol=0)

    left, values, right = torch.linalg.svd(halved["hidden.layer.weight"].double(), full_matrices=False)
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = 0.5 * 2**0.5 * (left * values) @ right
    torch.testing.assert_close(moved["hidden.layer.weight"], expected.float(), rtol=0, atol=1e-3)
    moments = [list(each.moments) for each in shard.parameters]
    assert moments == [["row_square"], ["momentum"], ["mean", "square"], ["row_square"]]


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_follows_torchs_own(shape):
    """torch's takes the Newton-Schulz rounds in bfloat16."""
    weight = torch.zeros(shape, requires_grad=True)
    theirs, rule = torch.optim.Muon([weight], lr=1, weight_decay=0, momentum=0.9), rules.Muon()
    ours, moments = torch.zeros(shape), rule.new_moments(weight.detach()).values()
    for gradient in torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)):
        weight.grad = gradient.clone()
        theirs.step()
        rule.direct(gradient, None, *moments)
        ours -= gradient
    assert (ours - weight).norm() < 0.03 * weight.norm()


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
