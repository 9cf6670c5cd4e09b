import numpy as np
import pytest
import torch

from distlm.data.examples import Examples
from distlm.model.softmax import RowOrder
from distlm.model.softmax.sampled import Proposal
from distlm.parallel.mesh import Mesh
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.step.step import step_for

from support import on_mesh, plain_network, take_step, torch_step, train_config, whole_tables

SAMPLED = ["softmax=sampled", "softmax.samples=16", "model.order=3", "model.features=4", "model.hidden=6"]
SAMPLED += ["train.batch_size=20"]


def zipf(size):
    return 10**6 // np.arange(1, size + 1)


def test_the_weighted_draws_estimate_any_sum_without_bias():
    proposal, values = Proposal(np.array([500, 0, 3, 80, 0, 9, 1, 200])), np.random.RandomState(0).rand(8)
    draws = (proposal.draw((0, step), 5) for step in range(4000))
    assert np.mean([(values[rows] * weights).sum() for rows, weights in draws]) == pytest.approx(
        values.sum(), rel=0.04
    )


@pytest.mark.parametrize("seed", range(8))
def test_no_draw_has_more_distinct_rows_than_its_bound(seed):
    random = np.random.RandomState(seed)
    proposal, samples = Proposal(random.permutation(zipf(random.randint(3, 3000)))), random.randint(1, 2000)
    most = max(len(proposal.draw((seed,), samples, block)[0]) for block in range(200))
    assert most <= proposal.most_distinct(samples) <= samples


def test_owners_get_even_shares_of_the_draws():
    proposal = Proposal(zipf(17_906)[RowOrder(17_906).words_of(range(17_906))])
    for step in range(20):
        rows, _ = proposal.draw((0, step), 512)
        assert np.bincount(rows % 4).max() < 1.25 * len(rows) / 4


def step_once(mesh, config, size, prepare=lambda shard: None):
    shard = Shard(config, zipf(size), mesh)
    prepare(shard)
    before = shard.output.table.value.clone()
    words = np.random.RandomState(0).randint(0, 500, (20, 3))
    loss = take_step(step_for(shard, 1), Rate(1, 0.01, 0.9), Examples(words[:, 1:], words[:, 0]))
    return shard, before, loss


def test_a_step_writes_only_the_rows_that_it_touched():
    ((shard, before, _),) = on_mesh(1, 1, lambda mesh: step_once(mesh, train_config(*SAMPLED), 5000))
    table = shard.output.table
    written = (table.value != before).any(1)
    assert 20 < written.sum() <= 20 + 16
    assert all((moment[~written] == 0).all() for moment in table.moments.values())
    deferred = torch.tensor([0.9] * 6 + [1.0])  # Weight decay leaves the biases alone.
    torch.testing.assert_close(table.read(slice(None))[~written], before[~written] * deferred)


@pytest.mark.parametrize("sharded", [False, True])
def test_bytes_a_step_do_not_follow_the_vocabulary(sharded):
    config = train_config(*SAMPLED, f"parallel.shard_features={sharded}")

    def sent(size):
        def work(mesh):
            step_once(mesh, config, size)
            return mesh.vocab.traffic.bytes, mesh.data.traffic.bytes

        return np.sum(on_mesh(2, 2, work, config), axis=0)

    assert sent(200_000) == pytest.approx(sent(2_000), rel=0.1)


def test_extreme_logits_stay_finite():
    def extreme(shard):
        shard.output.table.value[::2, -1], shard.output.table.value[1::2, -1] = 10_000, -10_000

    config = train_config(*SAMPLED)
    for shard, _, loss in on_mesh(3, 1, lambda mesh: step_once(mesh, config, 500, extreme), config):
        assert 10_000 < loss < 7 * 20_020
        assert all(each.value.isfinite().all() for each in shard.parameters)


@pytest.mark.parametrize("words", [0, 2, 9])
def test_the_loss_and_gradients_with_context_words_are_those_of_the_formula(words):
    config = train_config(
        *SAMPLED,
        "model.order=7",
        "train.batch_size=30",
        "optimizer=sgd",
        "model.dropout=0",
        f"softmax.context_words={words}",
    )
    counts, ids = zipf(40), np.random.RandomState(1).randint(0, 41, (30, 7))
    batch, shard = Examples(ids[:, 1:], ids[:, 0] % 40), Shard(config, counts, Mesh.alone(), torch.float64)
    before = whole_tables([shard])
    hidden = {name: each for name, each in before.items() if name.startswith("hidden")}
    network = plain_network(config.model, before["features"], hidden, before["output"])

    drawn, weights = shard.output.proposal.draw((config.seed, 1), 16)
    factors = torch.zeros(30, 40, dtype=torch.float64)
    factors[:, shard.order.words_of(range(40))[drawn]] = torch.from_numpy(weights)
    is_rare = 16 * (counts + 1) ** 0.6 / ((counts + 1) ** 0.6).sum() < 1
    for row, (context, target) in enumerate(zip(*batch, strict=True)):
        factors[row, [target, *(word for word in context[:words] if word < 40 and is_rare[word])]] = 1
    logits = network(torch.from_numpy(batch.contexts))
    loss = ((logits.exp() * factors).sum(1).log() - logits[range(30), batch.targets]).sum()
    loss.backward()

    found = take_step(torch_step(shard), Rate(1, config.train.batch_size, 1.0), batch)
    after = whole_tables([shard])
    torch.testing.assert_close(found, loss.detach())
    torch.testing.assert_close(before["output"][:, :-1] - after["output"][:, :-1], network.output.weight.grad)
    torch.testing.assert_close(before["features"] - after["features"], network.features.weight.grad)
