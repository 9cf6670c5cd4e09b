import weakref

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from distlm.config.schema import SoftmaxConfig
from distlm.model.parameter import NONE, Parameter
from distlm.model.softmax import RowOrder
from distlm.model.softmax.exact import ExactSoftmax
from distlm.parallel.layout import share
from distlm.parallel.ownership import Ownership

from support import on_mesh


def problem(size, examples, dtype, seed=0, width=5):
    generator = torch.Generator().manual_seed(seed)
    table, states = (
        torch.randn(shape, generator=generator, dtype=dtype)
        for shape in [(size, width + 1), (examples, width)]
    )
    return table, states, torch.randint(size, (examples,), generator=generator).numpy()


def sharded(table, states, targets, shards, scratch_mib=512.0):
    """Return the losses, both gradients, and what one shard sent in the step."""

    def work(mesh):
        ownership = Ownership.in_ranges(len(table), mesh.vocab)
        mine = Parameter("output", table[ownership.rows].clone(), ownership, NONE)
        layer, blocks = ExactSoftmax(SoftmaxConfig(scratch_mib=scratch_mib), mine, np.ones(len(table))), []
        log_probs = layer.log_probs(states, targets)
        mesh.vocab.traffic.__init__()
        leaf, terms = (
            states.clone().requires_grad_(),
            map(torch.from_numpy, layer.plan(targets, None, (), 0).arrays),
        )
        losses, log_sums, in_tiles = layer.losses(leaf, [], *terms)
        grad_states, grad_log_sums = torch.autograd.grad(0.25 * losses.sum(), [leaf, log_sums])
        for tile, gradient in in_tiles(grad_log_sums, 0.25):
            blocks.append(gradient)
            mine.value[tile] = torch.nan  # An update may change the rows once it has their gradient.
        largest_logit = float(table.abs().sum(1).max())
        rounding = 4 * torch.finfo(table.dtype).eps * largest_logit
        torch.testing.assert_close(log_probs, -losses, rtol=0, atol=rounding)
        return losses, grad_states, torch.cat(blocks), mesh.vocab.traffic

    losses, grad_states, grad_table, traffic = zip(*on_mesh(shards, 1, work), strict=True)
    assert all(torch.equal(each, grad_states[0]) for each in grad_states)
    return (losses[0], grad_states[0], torch.cat(grad_table)), traffic[0]


def by_autograd(table, states, targets):
    table, states = table.double().clone().requires_grad_(), states.double().clone().requires_grad_()
    losses = cross_entropy(
        states @ table[:, :-1].T + table[:, -1], torch.from_numpy(targets), reduction="none"
    )
    return losses.detach(), *torch.autograd.grad(0.25 * losses.sum(), [states, table])


@pytest.mark.parametrize("shards", [1, 2, 3, 7])
@pytest.mark.parametrize("scratch_mib", [512, 0.01, 1e-9], ids=["kept", "some-recomputed", "row-tiles"])
@pytest.mark.parametrize("scale", [1, 300], ids=["plain", "shifted"])
def test_uneven_shards_match_autograd_with_a_target_on_every_row(shards, scratch_mib, scale):
    table, states, _ = problem(101, 150, torch.float64)
    targets = np.arange(150) * 37 % 101
    found, traffic = sharded(table * scale, states, targets, shards, scratch_mib)
    torch.testing.assert_close(found, by_autograd(table * scale, states, targets), rtol=1e-9, atol=1e-10)
    assert traffic.collectives == (shards > 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_match_autograd_in_float32(seed):
    random = np.random.RandomState(seed)
    size, examples, width = random.randint(3, 9000), random.randint(0, 70), random.randint(1, 20)
    table, states, targets = problem(size, examples, torch.float32, seed, width)
    found, _ = sharded(table, states, targets, random.randint(1, 4), 10 ** random.uniform(-1.5, 1))
    torch.testing.assert_close(
        found, by_autograd(table, states, targets), rtol=1e-4, atol=1e-4, check_dtype=False
    )


@pytest.mark.parametrize(
    ("low", "high"), [(-10_000, 10_000), (10_000, 10_000), (-10_000, -10_000), (-80, 80)]
)
def test_extreme_logits_stay_finite_and_right(low, high):
    table, states, targets = problem(101, 40, torch.float32)
    table[:, -1] = low
    table[70:73, -1] = high
    (losses, grad_states, grad_table), traffic = sharded(table, states, targets, 3, scratch_mib=0.002)
    expected = by_autograd(table, states, targets)
    torch.testing.assert_close(
        (losses, grad_states, grad_table), expected, rtol=1e-3, atol=1e-2, check_dtype=False
    )
    assert traffic.collectives == 1


def test_traffic_does_not_grow_with_the_vocabulary():
    small, large = (sharded(*problem(size, 16, torch.float32), 2)[1].bytes for size in (50, 50_000))
    assert small == large > 0


def test_scratch_memory_is_capped(monkeypatch):
    alive, peaks = [], []

    def watched(left, right):
        result = left @ right
        if result.shape[1] == 64 and len(result) > 6:
            alive.append(weakref.ref(result))
            peaks.append(sum(each().nbytes for each in alive if each() is not None))
        return result

    monkeypatch.setattr("distlm.model.softmax.exact.product", watched)
    sharded(*problem(100_000, 64, torch.float32), 1, scratch_mib=5)
    assert 3 * 2**20 < max(peaks) <= 5 * 2**20


@pytest.mark.parametrize("size", [3, 4, 100, 101, 17_906, 2**16])
def test_rows_are_a_permutation_of_words(size):
    order = RowOrder(size)
    assert np.array_equal(order.rows_of(order.words_of(range(size))), np.arange(size))


def test_frequent_words_are_spread_over_the_shards():
    order, zipf = RowOrder(17_906), 1 / np.arange(10, 17_916)
    for shards in (2, 3, 8):
        loads = [zipf[order.words_of(share(17_906, shards, index))].sum() for index in range(shards)]
        assert max(loads) < 1.1 * np.mean(loads)
