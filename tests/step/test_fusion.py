"""On a GPU, `torch.compile` fuses the network. Its tracing and its shapes can be tested on any machine."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from distlm import randomness
from distlm.data.batches import Batches
from distlm.data.dataset import Dataset
from distlm.data.examples import Reach, examples_at, reach_of
from distlm.model.contexts import tiles_of
from distlm.parallel.mesh import Mesh
from distlm.ragged import ranges
from distlm.step.back_end import Plan
from distlm.step.graphs import fused
from distlm.step.masks import Masks
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.store.folder import Folder

from oracle import Oracle
from support import like_the_default, take_step, torch_step, train_config, whole_tables


@pytest.mark.slow
def test_the_network_is_one_graph_for_200_steps_and_is_the_oracles(data):
    config, data = train_config(*like_the_default("optimizer=sgd")), Dataset(Folder(data))
    shard, counters = Shard(config, data.counts(), Mesh.alone(), torch.float64), []
    oracle = Oracle(config, data.counts(), data.vocabulary().words.to_pylist(), whole_tables([shard]), 0)

    def counted(function):
        counters.append(CompileCounterWithBackend("aot_eager"))
        return torch.compile(function, backend=counters[-1], dynamic=False, fullgraph=True)

    torch.compiler.reset()
    step = torch_step(shard, fuse=counted)
    batches = Batches(data.split("train", reach_of(config.model)), 256, 0, span=8, joined=0.1)
    for at in range(1, 201):
        loss = take_step(step, Rate(at, 0.05, 0.999), batches[at]).item()
        if at <= 20:
            assert loss == pytest.approx(oracle.train(batches[at], at, 0.05, 0.999), rel=1e-9)
    assert [each.frame_count for each in counters] == [1, 1]


def test_records_of_any_lengths_do_not_each_get_a_tile_for_every_example():
    sizes = np.array([1] * 60 + list(range(2, 120)))
    positions = ranges(200 * np.arange(1, len(sizes) + 1), sizes).values
    contexts = examples_at(np.arange(2, 40_000), positions, 40_000, Reach(129)).contexts
    assert tiles_of(contexts, 40_000).words.size < contexts.size / 10


def test_bfloat16_covers_every_product_with_aligned_sides_and_stays_near_float32(data, monkeypatch):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function.__name__.partition(".")[0] in ("mm", "bmm", "addmm"):
                factors.extend(arguments[-2:])
            return function(*arguments, **(options or {}))

    def losses(precision):
        config = train_config(*like_the_default(f"optimizer=muon softmax.precision={precision}"))
        step = torch_step(shard := Shard(config, data.counts(), Mesh.alone()))
        batches = Batches(data.split("train", reach_of(config.model)), 256, 0, span=8)
        found = [take_step(step, Rate(at, 0.01, 1), batches[at]).item() for at in range(1, 11)]
        factors.clear()
        with Products():
            take_step(step, Rate(11, 0.01, 1), batches[11])
        assert {each.value.dtype for each in shard.parameters} == {torch.float32}
        return found

    monkeypatch.setattr("distlm.model.devices._has_bfloat16", lambda _: True)
    data, factors = Dataset(Folder(data)), []
    exact, rounded = losses("float32"), losses("bfloat16")
    assert rounded != exact and rounded == pytest.approx(exact, rel=2e-3)
    assert {(each.dtype, each.shape[-2] % 8, each.shape[-1] % 8) for each in factors} == {
        (torch.bfloat16, 0, 0)
    }


@pytest.mark.parametrize(
    ("device", "fuse"), [("cpu", lambda draw: draw), pytest.param("cuda", fused, marks=pytest.mark.gpu)]
)
def test_masks_have_numpys_bits(device, fuse):
    config = train_config("model.order=4", "model.features=7", "model.hidden=40", "model.dropout=0.3")
    masks, plan = Masks(Shard(config, np.ones(9), Mesh.alone())), Plan(5, 77, 2**33, 300)
    kept = fuse(masks.draw)(*(torch.from_numpy(each).to(device) for each in masks.plan(plan))).cpu()
    for name, width in [("x", 21), ("a", 40)]:
        draws = randomness.bits(plan.dropout_key(name), range(2**33, 2**33 + 300), width, np.uint16)
        found = masks.dropout(kept)(name, torch.ones(300, width)) > 0
        assert np.array_equal(found, draws >= round(0.3 * 2**16))
