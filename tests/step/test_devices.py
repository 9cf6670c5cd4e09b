"""These tests run the code that a GPU takes.

Without a GPU, torch's `meta` device stands in. It holds no values, so it fails on any read back to the host,
and on any tensor that was left there.
"""

import os
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distlm as package
from distlm.data.examples import Examples, Reach, examples_at
from distlm.errors import ClusterError, UserError, WorkerLost
from distlm.model.stored import StoredNetwork
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Mesh
from distlm.planning.costs import IDLE_WORKER_BYTES, Job
from distlm.runtime.checks import Requirements, require
from distlm.runtime.cluster import Cluster
from distlm.step.schedule import Rate
from distlm.step.shard import Shard

from support import (
    LONG,
    distlm,
    like_the_default,
    on_mesh,
    perplexity,
    rows,
    take_step,
    torch_step,
    train,
    train_config,
)

SOFTMAXES = ["softmax=exact", "softmax=sampled", "softmax=tree"]
EXTENDED = "model.tied=true model.layers=2 model.subwords=true model.buckets=1024 model.nonnegative=true"


def stepper(device, *overrides):
    config = replace(train_config("model.order=5", "softmax.scratch_mib=0.05", *overrides), device=device)
    (mesh,) = on_mesh(1, 1, lambda mesh: mesh)
    shard = Shard(config, np.arange(1000), mesh, words=lambda: pa.array([f"w{at}" for at in range(1000)]))
    step = torch_step(shard, lambda work: work)
    words = np.random.RandomState(0).randint(0, 1000, (32, 5))
    return lambda number: take_step(step, Rate(number, 0.01, 0.99), Examples(words[:, 1:], words[:, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize("settings", ["", "softmax.precision=bfloat16", EXTENDED])
def test_a_step_reads_nothing_back_from_the_device(monkeypatch, softmax, settings):
    monkeypatch.setattr("distlm.model.devices._has_bfloat16", lambda _: True)
    assert stepper("meta", softmax, *settings.split())(1).is_meta


@pytest.mark.parametrize("settings", [*SOFTMAXES[::2], EXTENDED, " ".join(like_the_default())])
def test_scoring_leaves_no_tensor_on_the_wrong_device(data, tmp_path, monkeypatch, settings):
    class ReadsZeros(TorchFunctionMode):
        """Only a call that would copy from a GPU may read a tensor."""

        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch.Tensor.cpu or (function is torch.Tensor.numpy and options):
                reads.append(arguments[0].is_meta)
                return function(torch.zeros(arguments[0].shape))
            return function(*arguments, **(options or {}))

    train(data, tmp_path / "run", *settings.split(), "train.max_steps=2").ok()
    monkeypatch.setattr(StoredNetwork, "on", lambda self, _: vars(self).update(device="meta") or self)
    reads = []
    with ReadsZeros():
        model = package.load(tmp_path / "run", device="cuda", infer_unknown=True)
        assert len(model.score_batch(["w1 w2 strange w3", "w4"])) == 2
        model = package.load(tmp_path / "run", device="cuda")
        model.next_words("w1")
        model.NullContextWrite(state := package.State())
        model.BaseScore(state, "w1", package.State())
        distlm("eval", tmp_path / "run", "device=cuda").ok()
    assert reads and all(reads)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_gets_one_line(data, models, tmp_path):
    train(data, tmp_path / "run", "device=cuda").refused("device=cuda", "device=cpu")
    (text := tmp_path / "text.txt").write_text("w1 w2\n")
    for command, *rest in ["eval"], ["score"], ["score", "--out", tmp_path / "run"]:
        distlm(command, models["neural"], text, *rest, "device=cuda").refused("device=cuda", "device=cpu")
    assert not (tmp_path / "run").exists()
    for device, cure in ("cuda", "device=cpu"), ("gpu", "'cpu' or 'cuda'"):
        with pytest.raises(UserError, match=cure):
            package.load(models["neural"], device=device)


@pytest.mark.parametrize(
    ("cuda", "capability", "precision", "words"),
    [
        (None, (9, 0), "auto", "a build for CPUs only"),
        ("13.0", (7, 5), "bfloat16", "Tesla, and bfloat16"),
        ("13.0", (7, 0), "auto", "Tesla, which is too old"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_the_cause(
    data, tmp_path, monkeypatch, cuda, capability, precision, words
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    answers = {"is_available": True, "device_count": 1, "get_device_capability": capability}
    answers |= {"get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"], "get_device_name": "Tesla"}
    for name, answer in (answers | {"get_device_properties": SimpleNamespace(total_memory=2**34)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    train(data, tmp_path / "run", "device=cuda", f"softmax.precision={precision}").refused(words)


@pytest.mark.cluster
def test_workers_see_their_nodes_gpus_and_faults_name_their_causes(monkeypatch):
    """Ray takes the number of GPUs on trust, so real actors can be given cards that do not exist."""

    def pretend(_):
        torch.version.cuda, own = "13.0", os.environ["CUDA_VISIBLE_DEVICES"][0]
        answers = {"is_available": True, "get_device_capability": (8, 0), "get_arch_list": ["sm_80"]}
        for name, answer in (answers | {"get_device_name": "T4" if own == "1" else "V100"}).items():
            setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    def fail(_):
        raise RuntimeError("NCCL error: unhandled cuda error\nLast error:\nCuda failure 'no peer access'")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with Cluster(train_config("device=cuda")) as cluster:
        cluster.start_ray([layout := Layout(1, 3, 1, "cuda")])
        with cluster.placer.slots(layout, "packed") as slots, cluster.actors(layout, slots) as group:
            shown = group.call(lambda _: os.environ["CUDA_VISIBLE_DEVICES"].split(","))
            assert sorted(each[0] for each in shown) == ["0", "1", "2"] and set(map(len, shown)) == {3}
            group.call(pretend)
            with pytest.raises(ClusterError, match="has a T4 beside a V100"):
                require(group, Requirements())
            with pytest.raises(WorkerLost, match="no peer access"):
                group.call(fail)


@pytest.mark.parametrize("data_shards", [1, pytest.param(2, marks=pytest.mark.cluster)])
def test_several_planners_give_the_run_of_one(data, tmp_path, data_shards):
    settings = like_the_default("softmax.precision=bfloat16 train.late_rows=true train.max_steps=45")
    train(data, tmp_path / "one", *settings).ok()
    train(data, tmp_path / "four", *settings, "parallel.threads=4", f"parallel.data={data_shards}").ok()
    assert dict(rows(tmp_path / "four", "loss")) == pytest.approx(
        dict(rows(tmp_path / "one", "loss")), rel=1e-3
    )


@pytest.mark.parametrize("settings", ["model.layers=6", "train.span=8", "softmax.samples=4096"])
def test_plan_knows_the_memory_of_a_gpus_step(settings):
    class Peak(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
                if storage.device.type == "meta":
                    alive[storage] = storage.nbytes()
            totals.append(sum(alive.values()))
            return result

    sizes = "model.features=256 model.hidden=256 model.order=65 softmax.context_words=64 softmax.samples=1024"
    sizes += " train.batch_size=16384 train.span=64 softmax.block=1024 train.late_rows=true"
    config = replace(train_config(*like_the_default(sizes, settings)), device="meta")
    counts, alive, totals = 10**6 // np.arange(1, 20_001), weakref.WeakKeyDictionary(), []
    tokens = np.random.RandomState(0).choice(20_000, 10**5, p=counts / counts.sum()).clip(1)
    positions = (np.arange(16384) // config.train.span * 30 + 64) + np.arange(16384) % config.train.span
    with Peak():
        step = torch_step(Shard(config, counts, Mesh.alone()))
        take_step(step, Rate(1, 0.01, 1), examples_at(tokens, positions, 20_000, Reach(65)))
    predicted = Job(config, counts).memory_bytes(Layout(device="cuda")) - IDLE_WORKER_BYTES
    assert predicted == pytest.approx(max(totals), rel=0.2)


@pytest.mark.gpu
@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_a_cuda_step_does_not_synchronise(softmax):
    step = stepper("cuda", softmax, "softmax.precision=bfloat16")
    step(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize(
    "settings", [*SOFTMAXES, " ".join([*LONG, "softmax=sampled softmax.samples=20 softmax.context_words=24"])]
)
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("parallel.vocab=1", marks=pytest.mark.gpu),
        pytest.param("parallel.vocab=2", marks=[pytest.mark.gpu(2), pytest.mark.cluster]),
        pytest.param("parallel.data=2", marks=[pytest.mark.gpu(2), pytest.mark.cluster]),
    ],
)
def test_cuda_gives_the_cpus_run_and_resumes_it(data, tmp_path, monkeypatch, settings, layout):
    monkeypatch.setattr("distlm.step.on_torch.fused", lambda function: function)  # `hardware.py` compiles.
    settings += " softmax.precision=float32"
    train(data, tmp_path / "cpu", *settings.split(), "train.max_steps=100").ok()
    for limit in (40, 100):
        train(
            data, tmp_path / "cuda", *settings.split(), "device=cuda", layout, f"train.max_steps={limit}"
        ).ok()
    assert dict(rows(tmp_path / "cuda", "loss")) == pytest.approx(
        dict(rows(tmp_path / "cpu", "loss")), rel=1e-4
    )
    on_the_gpu = perplexity(tmp_path / "cuda", data, "device=cuda")
    assert on_the_gpu == pytest.approx(perplexity(tmp_path / "cuda", data), rel=1e-5)
