"""A step that is captured and replayed must train as the plain one does.

Without a GPU, a recording of torch's operations stands in for a CUDA graph. Like one, it replays them on the
same memory, with the same shapes and Python numbers, and runs none of the Python between them.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distlm.data.examples import Examples
from distlm.model.parameter import Parameter
from distlm.parallel.mesh import Mesh
from distlm.step.graphs import cuda_capture
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.step.torch_rows import TorchRowOps

from support import take_step, torch_step, train_config, whole_tables

WORDS = 300
SIZES = [40] * 19 + [17] + [40] * 10
SETTINGS = [
    "",
    "softmax=sampled softmax.context_words=2",
    "optimizer=sgd model.tied=true model.layers=2 model.nonnegative=true softmax.scratch_mib=0.01",
    "softmax=sampled model.tied=true model.direct=true softmax.normalizer_penalty=0.1 softmax.samples=900",
    "softmax=sampled softmax.context_words=3 model.encoder=long model.window=1 model.tied=true",
    "softmax=sampled softmax.block=16 model.encoder=deep model.window=1 model.layers=2 model.hidden=8 "
    "model.ngram_rows=64 optimizer=muon",
    "softmax=sampled train.init_features=lsi train.freeze_features=true",
]


class Recording(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.calls, self.has_run = [], False
        with self:
            work()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        assert all(isinstance(each, torch.Tensor | None) for each in tree_leaves(result)), (
            "a read by the host"
        )
        assert function is not torch.ops.aten.lift_fresh.default, "a copy from the host"
        self.calls.append((function, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def __call__(self):
        for function, arguments, options, result in self.calls if self.has_run else ():
            again = function(*arguments, **options)
            for place, values in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if place is not None and place.data_ptr() != values.data_ptr():
                    place.copy_(values)
        self.has_run = True  # Unlike a capture, recording has already done the work once.


def trained(settings, capture, device="cpu"):
    common = "model.order=4 model.features=6 model.hidden=7 model.dropout=0.2 train.batch_size=40"
    config = replace(train_config(*f"{common} {settings} softmax.precision=float32".split()), device=device)
    mesh, random = Mesh.alone(), np.random.RandomState(0)
    shard = Shard(
        config, 1000 // np.arange(1, WORDS + 1), mesh, torch.float64 if device == "cpu" else torch.float32
    )
    step, losses = torch_step(shard, capture), []
    for at, size in enumerate(SIZES, 1):
        ids = (WORDS ** random.rand(size, 4)).astype(int)
        batch = Examples(np.where(random.rand(size, 3) < 0.1, WORDS, ids[:, 1:]), ids[:, 0])
        losses.append(take_step(step, Rate(at, 0.01 / at, 1 - 0.01 * at), batch))
    return torch.stack(losses), whole_tables([shard])


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    ("device", "capture"),
    [("cpu", lambda: Recording), pytest.param("cuda", cuda_capture, marks=pytest.mark.gpu)],
)
def test_replays_train_as_plain_steps_do(settings, device, capture):
    capture, replays = capture(), []

    def counted(work):
        replay = capture(work)
        return lambda: replays.append(replay())

    found, within = trained(settings, counted, device), 1e-10 if device == "cpu" else 1e-3
    plain = trained(settings, lambda work: work, device)
    torch.testing.assert_close(found, plain, rtol=0, atol=0)
    torch.testing.assert_close(
        found, trained(settings, None), rtol=within, atol=within, check_dtype=False, check_device=False
    )
    assert len(replays) >= 10


@pytest.mark.parametrize("settings", SETTINGS[:4])
def test_a_step_that_cannot_be_captured_warns_once_and_trains(caplog, monkeypatch, settings):
    def refuse(work):
        with monkeypatch.context() as patch:  # A capture runs the step's Python, and changes no weight.
            patch.setattr(TorchRowOps, "descend", lambda *_: None)
            patch.setattr(Parameter, "decay", lambda self, rows, *_: rows)
            patch.setattr(torch.Tensor, "index_copy_", lambda *_: None)
            work()
        raise RuntimeError("operation not permitted when stream is capturing")

    torch.testing.assert_close(trained(settings, refuse), trained(settings, None), rtol=1e-10, atol=1e-10)
    assert caplog.text.count("cannot be captured") == 1
