"""Both back ends must agree with the plain network under autograd, on any threads and on any mesh."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch

from distlm.data.examples import Examples, Reach, examples_at
from distlm.parallel.mesh import Mesh
from distlm.step import step as steps
from distlm.step.compiled import CompiledBackEnd, can_compile, division
from distlm.step.schedule import Rate, Schedule
from distlm.step.shard import Shard
from distlm.step.step import Step, step_for

from oracle import Oracle
from support import on_mesh, take_step, torch_step, train_config, whole_tables

ANCHOR = 0.05
SPELT = "model.subwords=true model.buckets=1024"
FEATURES = [
    "",
    "model.direct=true model.dropout=0 softmax.normalizer_penalty=0.5",
    "model.hidden=0 model.direct=true model.tied=true",
    f"model.layers=3 model.direct=true model.tied=true model.nonnegative=true {SPELT}",
    f"parallel.shard_features=true {SPELT}",
    "train.init_features=lsi train.freeze_features=true",
    "model.encoder=long model.order=20 model.tied=true model.layers=2 train.span=8 softmax.context_words=30",
    "softmax.context_words=2 softmax.normalizer_penalty=0.2",
    f"model.encoder=long model.order=40 model.window=1 model.averages=1 model.dropout=0 {SPELT}",
    "train.init_features=vectors.txt softmax.scratch_mib=0.1 softmax.samples=5000",
    "model.encoder=deep model.order=12 model.layers=3 model.tied=true model.ngram_rows=97 softmax.block=16 "
    "softmax.context_words=9 model.induction=2",
    "model.ngram_rows=5000 parallel.shard_features=true softmax.block=7",
]
MORE_FEATURES = [
    "model.tied=true",
    "model.tied=true model.hidden=5 model.nonnegative=true",
    f"{SPELT} parallel.shard_features=true model.nonnegative=true",
    f"softmax.normalizer_penalty=0.5 model.tied=true model.layers=2 {SPELT}",
]
SOFTMAXES = ["softmax=exact", "softmax=sampled", "softmax=tree"]


def configured(*settings):
    common = (
        "model.order=4 model.features=5 model.hidden=19 model.dropout=0.3 softmax.samples=40 optimizer=sgd"
    )
    return train_config(*dict.fromkeys(" ".join([common, "train.batch_size=75", *settings]).split()))


def batch(words, size, order, seed):
    """Long contexts come in runs, as consecutive examples do. Those of the even seeds cross records."""
    if order > 10:
        random = np.random.RandomState(seed)
        tokens = ((words + 1) ** random.rand(2000) - 1).astype(int)
        positions = (random.randint(order, 1900, size)[:, None] + np.arange(23)).ravel()[:size]
        return examples_at(tokens, positions, words, Reach(order, seed % 2 == 0))
    ids = (words + 1) ** np.random.RandomState(seed).rand(size, order) - 1
    return Examples(np.where(ids[:, 1:] < 1, words, ids[:, 1:]).astype(int), ids[:, 0].astype(int))


def batches_for(config, words):
    size = config.train.batch_size
    sizes = [size, 2, size, size // 2, size]
    return [batch(words, each, config.model.order, at) for at, each in enumerate(sizes)]


def vocabulary(words):
    return 1000 // np.arange(1, words + 1), ["</s>", "<unk>", *(f"w{at}" for at in range(2, words))]


def new_shard(config, mesh, dtype, words, prepare):
    counts, spellings = vocabulary(words)
    shard = Shard(config, counts, mesh, dtype, lambda: pa.array(spellings))
    for each in shard.parameters:
        if each.anchor is not None:
            each.anchor += ANCHOR
    prepare(shard)
    return shard


def trained(config, vocab=1, data=1, threads=None, words=301, lr=0.3, prepare=lambda shard: None):
    """Return the losses of some steps and of a validation, and the weights. No `threads` means torch."""
    batches = batches_for(config, words)

    def work(mesh):
        shard = new_shard(config, mesh, torch.float32 if threads else torch.float64, words, prepare)
        step = Step(shard, CompiledBackEnd(shard, threads)) if threads else torch_step(shard)
        plans = [step.plan(at, each.take(shard.share)) for at, each in enumerate(batches, 1)]
        following = [*plans[1:3], None, *plans[4:], None]  # Late rows need not have been fetched ahead.
        losses = [
            step.run(plan, Rate(at, lr, 0.9), following[at - 1]).item() for at, plan in enumerate(plans, 1)
        ]
        return shard, mesh.data.sum(torch.tensor(losses + shard.losses(batches[:2]), dtype=torch.float64))

    shards, losses = zip(*on_mesh(vocab, data, work, config), strict=True)
    assert all(torch.equal(each, losses[0]) or each.isnan().any() for each in losses)
    return losses[0], whole_tables(shards)


def by_autograd(config, words=301, lr=0.3, prepare=lambda shard: None):
    """Return what `trained` should."""
    batches, shard = (
        batches_for(config, words),
        new_shard(config, Mesh.alone(), torch.float64, words, prepare),
    )
    anchor = ANCHOR if config.train.init_features == "vectors.txt" else 0
    oracle = Oracle(config, *vocabulary(words), whole_tables([shard]), anchor)
    losses = [oracle.train(each, at, lr, 0.9) for at, each in enumerate(batches, 1)]
    losses += map(oracle.validate, batches[:2])
    return torch.tensor(losses, dtype=torch.float64), oracle.weights


def assert_agree(found, expected, weights_within=2e-5):
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(found[1], expected[1], rtol=2e-5, atol=weights_within, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize("features", FEATURES + MORE_FEATURES)
def test_the_torch_step_is_autograds_alone_and_on_a_mesh(softmax, features):
    config = configured(softmax, features)
    expected = by_autograd(config)
    for layout in [(1, 1), (3, 2), (2, 3)]:
        torch.testing.assert_close(trained(config, *layout), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize("features", FEATURES)
def test_the_compiled_step_is_autograds_on_threads_and_on_a_mesh(monkeypatch, softmax, features):
    monkeypatch.setattr(steps, "BUCKET_BYTES", 2000)
    config = configured(softmax, features)
    expected = by_autograd(config)
    assert_agree(trained(config, threads=1), expected)
    assert_agree(trained(config, threads=3), expected)
    assert_agree(trained(config, vocab=2, data=2, threads=2), expected)


@pytest.mark.slow
@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize("features", FEATURES)
def test_late_rows_are_autograds_with_each_gradient_held_back_a_step(softmax, features):
    config = configured(softmax, features, "train.late_rows=true")
    expected = by_autograd(config)
    assert_agree(trained(config, threads=1), expected)
    assert_agree(trained(config, vocab=2, data=2, threads=2), expected)
    for layout in [(1, 1), (2, 2)]:
        torch.testing.assert_close(trained(config, *layout), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize("features", [FEATURES[3], FEATURES[6], f"{FEATURES[10]} train.late_rows=true"])
def test_deferred_products_are_autograds(monkeypatch, softmax, features):
    for name, value in [("_MOST_COPIES", 0), ("_DEFERRED_EXAMPLES", 16), ("_LONGEST_SIDE", 8)]:
        monkeypatch.setattr(division, name, value)
    config = configured(softmax, features, "train.batch_size=290 model.hidden=70")
    assert_agree(trained(config, data=2, threads=3), by_autograd(config))


@pytest.mark.parametrize("threads", [2, 16, 96, 192])
@pytest.mark.parametrize("weights", [50_000, 5_000_000])
def test_every_thread_has_a_task_and_the_copies_of_the_gradients_are_bounded(threads, weights):
    found = division.Division.of(512 * threads, threads, weights, rounds=2)
    tasks = found.of_examples(512 * threads)
    assert min(map(len, tasks)) >= threads
    assert sum(map(len, tasks)) >= 2 * threads
    assert found.copies * weights <= 2**25


@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_optimizers_kernels_agree_with_its_torch_form(softmax, optimizer):
    sizes = (
        "model.features=9 model.hidden=11 model.encoder=deep model.order=8 model.layers=2 model.ngram_rows=50"
    )
    config = train_config(softmax, f"optimizer={optimizer}", *sizes.split(), "train.batch_size=600")
    # Adam takes a whole step on a gradient that is hardly more than its rounding error.
    assert_agree(trained(config, 1, 3, threads=2, lr=0.01), trained(config, lr=0.01), weights_within=2e-3)


@pytest.mark.parametrize("seed", range(15))
def test_random_shapes_agree_with_autograd(seed):
    random = np.random.RandomState(seed)
    words, size, order, features, hidden = (
        random.randint(*each) for each in [(3, 2000), (2, 700), (2, 7), (1, 70), (1, 300)]
    )
    sizes = f"train.batch_size={size} model.order={order} model.features={features} model.hidden={hidden}"
    config = train_config(SOFTMAXES[seed % 3], "optimizer=sgd", *sizes.split())
    found = trained(config, *random.randint(1, [3, 4, 5]).tolist(), words=words, lr=0.1)
    assert_agree(found, by_autograd(config, words=words, lr=0.1))


@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_the_same_threads_give_the_same_bits(softmax):
    config = train_config(softmax, "train.batch_size=1500", "model.features=16", "model.hidden=16")
    first, *others = (trained(config, threads=4, words=3000, lr=0.01) for _ in range(3))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize(("low", "high"), [(-3000, 3000), (3000, 3000), (-3000, -3000)])
def test_extreme_logits_are_shifted_safely(softmax, low, high):
    def extreme(shard):
        for table in shard.output.parameters:
            table.value[:, -1] = torch.where(torch.tensor(table.rows) % 7 == 6, high, low)

    config = configured(softmax)
    found, expected = trained(config, 2, 1, 2, prepare=extreme), by_autograd(config, prepare=extreme)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2, check_dtype=False)


@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize("where", [0, 1, -1], ids=["features", "encoder", "output"])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_weights_that_are_not_finite_show_in_the_loss(softmax, where, fault):
    def spoil(shard):
        shard.parameters[where].value[::2, :2] = fault

    assert not trained(configured(softmax), threads=2, prepare=spoil)[0][0].isfinite()


def test_only_what_has_no_kernels_takes_the_torch_path():
    def is_compiled(*settings, dtype=torch.float32):
        return can_compile(Shard(configured(*settings), np.ones(50), Mesh.alone(), dtype))

    assert all(is_compiled(softmax, "model.layers=2") for softmax in SOFTMAXES)
    assert not is_compiled("softmax.precision=bfloat16")
    assert not is_compiled(dtype=torch.float64)


@pytest.mark.parametrize(
    "make_step", [torch_step, lambda shard: step_for(shard, 1)], ids=["torch", "compiled"]
)
def test_decay_that_float32_cannot_hold_in_one_step_still_reaches_the_weights(make_step):
    config, mesh = train_config("model.features=8", "model.hidden=8", "model.order=2"), Mesh.alone()
    shard, shrink, steps = Shard(config, np.ones(5), mesh), 1 - 2e-8, 600
    before, step = whole_tables([shard]), make_step(shard)
    for at in range(1, steps + 1):
        take_step(step, Rate(at, 0.0, shrink), batch(5, 4, 2, at))
    for name in ("features", "hidden.layer.weight"):
        decay = (whole_tables([shard])[name].double() / before[name]).log().mean().item()
        assert decay == pytest.approx(steps * math.log(shrink), abs=2**-19)


@pytest.mark.parametrize(
    ("tokens", "settings"),
    [(1e7, ""), (1e9, ""), (1e10, ""), (1e11, ""), (1e10, "optimizer.lr=1e-5 optimizer.weight_decay=1e-3")],
)
def test_a_long_runs_total_decay_is_the_closed_forms(tokens, settings):
    """A linear schedule's rates add up to half the peak times the steps.

    The run is too long to take, so this skips from one step at which decay is applied to the next.
    """
    config = train_config("train.epochs=1", "model.features=8", "optimizer.warmup_steps=0", *settings.split())
    schedule, table = Schedule(config, int(tokens)), Shard(config, np.ones(50), Mesh.alone()).parameters[0]
    weights, total = table.value.numpy().copy(), schedule.total_steps
    stride = max(1, int(2**-18 / (1 - schedule.rate(1).shrink)))
    for step in range(1, total + 1, stride):
        before = table.applied_decay()
        table.log_decay += stride * math.log(schedule.rate(step).shrink)
        weights *= np.float32(math.exp(table.applied_decay() - before))
    expected = -schedule.rate(1).lr * schedule.weight_decay * total / 2
    assert np.log(weights / table.value.numpy()).mean() == pytest.approx(expected, rel=1e-3)
