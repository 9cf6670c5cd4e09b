"""These tests run the code that a GPU takes.

Without a GPU, torch's `meta` device stands in. It holds no values, so it fails on any read back to the host,
and on any tensor that was left there.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from distlm.data.examples import Examples
from distlm.step.schedule import Rate
from distlm.step.shard import Shard

from support import LONG, on_mesh, rows, take_step, torch_step, train, train_config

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
def test_a_step_reads_nothing_back_from_the_device(softmax, settings):
    assert stepper("meta", softmax, *settings.split())(1).is_meta


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_gets_one_line(data, tmp_path):
    train(data, tmp_path / "run", "device=cuda").refused("device=cuda", "device=cpu")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("cuda", "capability", "precision", "words"),
    [
        (None, (9, 0), "float32", "a build for CPUs only"),
        ("13.0", (7, 5), "bfloat16", "Tesla T4, and bfloat16"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_the_cause(
    data, tmp_path, monkeypatch, cuda, capability, precision, words
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    answers = {"is_available": True, "device_count": 1, "get_device_capability": capability}
    for name, answer in (answers | {"get_device_name": "Tesla T4"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    train(data, tmp_path / "run", "device=cuda", f"softmax.precision={precision}").refused(words)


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
def test_cuda_gives_the_cpus_run_and_resumes_it(data, tmp_path, settings, layout):
    train(data, tmp_path / "cpu", *settings.split(), "train.max_steps=100").ok()
    for limit in (40, 100):
        train(
            data, tmp_path / "cuda", *settings.split(), "device=cuda", layout, f"train.max_steps={limit}"
        ).ok()
    assert dict(rows(tmp_path / "cuda", "loss")) == pytest.approx(
        dict(rows(tmp_path / "cpu", "loss")), rel=1e-4
    )
