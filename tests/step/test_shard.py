"""The sharded step must agree with the plain network under autograd and torch's own optimisers."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from distlm import randomness
from distlm.data.examples import Examples
from distlm.model.softmax import RowOrder
from distlm.model.softmax.sampled import Proposal
from distlm.parallel.mesh import Mesh
from distlm.step import step as steps
from distlm.step.schedule import Rate, Schedule
from distlm.step.shard import Shard

from support import on_mesh, plain_network, take_step, torch_step, train_config, whole_tables

V = 101
COUNTS = 1000 // np.arange(1, V + 1)
SHAPES = {
    "hidden": ["model.hidden=7"],
    "direct": ["model.hidden=7", "model.direct=true"],
    "linear": ["model.hidden=0", "model.direct=true"],
    "sharded-features": ["model.hidden=7", "parallel.shard_features=true"],
    "sampled": ["model.hidden=7", "model.direct=true", "softmax=sampled", "softmax.samples=40"],
    "penalised": ["model.hidden=7", "softmax.normalizer_penalty=0.7"],
    "sampled-penalised": ["model.hidden=7", "softmax=sampled", "softmax.normalizer_penalty=0.7"],
    "few-samples": ["model.hidden=7", "softmax=sampled", "softmax.samples=1", "parallel.shard_features=true"],
}


def configured(*overrides):
    return train_config("model.order=4", "model.features=3", "model.dropout=0.3", "seed=5", *overrides)


def batch(size, step=0):
    random = np.random.RandomState(step)
    return Examples(random.randint(0, V + 1, (size, 3)), random.permutation(max(size, V))[:size] % V)


def whole(config, shards):
    """Give the plain network the workers' values."""
    tables = whole_tables(shards)
    hidden = {name: value for name, value in tables.items() if name.startswith("hidden")}
    return plain_network(config.model, tables["features"], hidden, tables["output"])


def initial_network(config):
    return whole(config, on_mesh(1, 1, lambda mesh: Shard(config, COUNTS, mesh, torch.float64)))


def summed_loss(network, config, step, examples, penalty=0):
    def dropout(name, values):
        draws = randomness.bits(
            (config.seed, "dropout", step, name), range(len(values)), values.shape[1], np.uint16
        )
        rate = round(config.model.dropout * 2**16) / 2**16
        return values * torch.from_numpy(draws / 2**16 >= rate) / (1 - rate)

    contexts, targets = map(torch.from_numpy, examples)
    logits = network(contexts, dropout)
    if config.softmax.name == "exact":
        return cross_entropy(logits, targets, reduction="sum") + penalty * logits.logsumexp(1).square().sum()
    word_of_row = RowOrder(V).words_of(range(V))
    drawn, factors = Proposal(COUNTS[word_of_row]).draw((config.seed, step), config.softmax.samples)
    weights = torch.zeros_like(logits)
    weights[:, word_of_row[drawn]] = torch.from_numpy(factors)
    weights[range(len(targets)), targets] = 1
    log_sums = (weights * logits.exp()).sum(1).log()
    return (log_sums - logits[range(len(targets)), targets] + penalty * log_sums.square()).sum()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("vocab", "data", "size"), [(1, 1, 110), (3, 1, 110), (7, 1, 110), (2, 3, 110), (2, 3, 2)]
)
def test_loss_and_every_gradient_match_autograd(shape, vocab, data, size):
    config, examples = configured(*SHAPES[shape], "train.batch_size=110", "optimizer=sgd"), batch(size)

    def work(mesh):
        shard = Shard(config, COUNTS, mesh, torch.float64)
        before = [each.value.clone() for each in shard.parameters]
        loss = mesh.data.sum(take_step(torch_step(shard), Rate(9, 1.0, 1.0), examples)[None])
        assert mesh.vocab.traffic.collectives <= 1 + 2 * config.parallel.shard_features
        for each, initial in zip(shard.parameters, before, strict=True):
            each.value = initial - each.value  # At this rate, a weight moves by its gradient.
        return shard, loss.item()

    workers, losses = zip(*on_mesh(vocab, data, work, config), strict=True)
    network = initial_network(config)
    loss = summed_loss(network, config, 9, examples)
    (summed_loss(network, config, 9, examples, config.softmax.normalizer_penalty) / 110).backward()
    assert list(losses) == pytest.approx([loss.item()] * len(workers), rel=1e-12)
    expected = {name: each.grad for name, each in network.named_parameters()}
    torch.testing.assert_close(whole(config, workers).state_dict(), expected, rtol=1e-9, atol=1e-13)


def trained(config, vocab, data, length):
    def work(mesh):
        shard, schedule = Shard(config, COUNTS, mesh, torch.float64), Schedule(config, 10 * length)
        step = torch_step(shard)
        for at in range(1, length + 1):
            take_step(step, schedule.rate(at), batch(10, at))
        return shard

    return whole(config, on_mesh(vocab, data, work, config)).state_dict()


@pytest.mark.parametrize("shape", ["direct", "sampled", "few-samples"])
@pytest.mark.parametrize(("vocab", "data"), [(1, 1), (3, 2)])
def test_sgd_is_the_papers_also_where_rows_get_their_decay_late(monkeypatch, shape, vocab, data):
    monkeypatch.setattr(steps, "BUCKET_BYTES", 1000)
    settings = ["optimizer=sgd", "optimizer.lr=0.02", "optimizer.weight_decay=0.1", "optimizer.slowdown=0.01"]
    config = configured(*SHAPES[shape], *settings, "train.batch_size=10")
    network = initial_network(config)
    for step in range(1, 21):
        penalty = sum(each.square().sum() for name, each in network.named_parameters() if "bias" not in name)
        network.zero_grad()
        (summed_loss(network, config, step, batch(10, step)) + 10 * 0.1 / 2 * penalty).backward()
        torch.optim.SGD(network.parameters(), lr=0.02 / (1 + 0.01 * 10 * (step - 1))).step()
    torch.testing.assert_close(trained(config, vocab, data, 20), network.state_dict(), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(("vocab", "data"), [(1, 1), (3, 2)])
def test_adamw_is_torchs_with_untouched_features_only_decaying(vocab, data):
    settings = ["optimizer.lr=0.02", "optimizer.weight_decay=0.5", "train.epochs=1", "train.batch_size=10"]
    config = configured(*SHAPES["direct"], *settings)
    network, groups = initial_network(config), defaultdict(list)
    for name, each in network.named_parameters():
        groups[0.0 if "bias" in name else 0.5].append(each)
    adamw = torch.optim.AdamW([{"params": each, "weight_decay": decay} for decay, each in groups.items()])
    features = network.features.weight
    for step in range(1, 31):
        lr = 0.02 * min(step / 3, (31 - step) / 28)
        for group in adamw.param_groups:
            group["lr"] = lr
        network.zero_grad()
        (summed_loss(network, config, step, batch(10, step)) / 10).backward()
        untouched = np.setdiff1d(np.arange(V + 1), batch(10, step).contexts)
        moments = [adamw.state[features].get(name, features * 0) for name in ("exp_avg", "exp_avg_sq")]
        before = [features[untouched] * (1 - lr * 0.5), *(moment[untouched] for moment in moments)]
        adamw.step()
        after = [features, adamw.state[features]["exp_avg"], adamw.state[features]["exp_avg_sq"]]
        for tensor, rows in zip(after, before, strict=True):
            tensor.data[untouched] = rows.detach()
    torch.testing.assert_close(trained(config, vocab, data, 30), network.state_dict(), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("shape", ["hidden", "few-samples"])
@pytest.mark.parametrize("size", [1003, 2])
def test_validation_is_exact_and_scores_each_example_once_on_three_data_shards(shape, size):
    config, examples = configured(*SHAPES[shape]), batch(size)

    def work(mesh):
        return mesh.data.sum(
            torch.tensor(Shard(config, COUNTS, mesh, torch.float64).losses([examples]), dtype=torch.float64)
        ).item()

    contexts, targets = map(torch.from_numpy, examples)
    expected = cross_entropy(initial_network(config)(contexts), targets, reduction="sum").item()
    assert on_mesh(2, 3, work, config) == pytest.approx([expected] * 6, rel=1e-12)


def test_dropout_drops_its_share_and_keeps_the_mean():
    config = train_config(
        "model.order=2", "model.features=100", "model.dropout=0.25", "train.batch_size=1000"
    )
    shard, masks = Shard(config, COUNTS, Mesh.alone()), []
    shard.encoder.register_forward_pre_hook(
        lambda _, given: masks.append(given[1]("x", torch.ones(1000, 100)))
    )
    step, ids = torch_step(shard), np.zeros((1000, 1), int)
    for number in (1, 2):
        take_step(step, Rate(number, 0.0, 1.0), Examples(ids, ids[:, 0]))
    first, second = masks[-2:]
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean().item() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(1 / 16, abs=0.005)
