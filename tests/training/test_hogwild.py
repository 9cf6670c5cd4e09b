import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from distlm.data.dataset import Dataset
from distlm.errors import UserError
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import WorkerContext
from distlm.store.folder import Folder
from distlm.training.hogwild import worker_for

from support import SMALL, DictRendezvous, train, train_config

needs_memfd = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python has no memfd_create")


def workers(data, count, *overrides):
    config, rendezvous = train_config(*SMALL, "parallel=hogwild", *overrides), DictRendezvous()
    slots = [WorkerContext(Layout(data=count), rank, rendezvous) for rank in range(count)]
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda context: worker_for(context, config, Dataset(Folder(data))), slots))


@needs_memfd
@pytest.mark.parametrize("softmax", ["exact", "sampled"])
def test_workers_that_take_turns_are_one_worker(data, softmax):
    (alone,), group = workers(data, 1, f"softmax={softmax}"), workers(data, 3, f"softmax={softmax}")
    for turn in range(9):
        steps, order = range(1 + 4 * turn, 5 + 4 * turn), group[turn % 3 :] + group[: turn % 3]
        assert [each.train(steps).losses for each in order] == [alone.train(steps).losses, [0] * 4, [0] * 4]
    for each in (alone, *group):
        each.prepare_validation(1000)
    assert [loss for each in group for loss in each.validate(range(2))] == alone.validate(range(2))


@needs_memfd
def test_racing_workers_take_each_step_once(data):
    with ThreadPoolExecutor(3) as threads:
        stretches = list(threads.map(lambda each: each.train(range(1, 61)).losses, workers(data, 3)))
    assert [sum(loss > 0 for loss in step) for step in zip(*stretches, strict=True)] == [1] * 60


@pytest.mark.parametrize(
    "setting",
    [
        "parallel.vocab=2",
        "parallel.placement=spread",
        "parallel.max_workers=4",
        "device=cuda",
        "train.late_rows=true",
    ],
)
def test_what_it_cannot_do_is_refused(data, tmp_path, setting):
    train(data, tmp_path, "parallel=hogwild", setting).refused("hogwild", setting.partition("=")[0])


def forbidden(name):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("lack", ["in Python", "in the kernel"])
def test_a_system_without_memfd_create_is_told_so(data, tmp_path, monkeypatch, lack):
    monkeypatch.setattr(os, "memfd_create", forbidden, raising=False)
    if lack == "in Python":
        monkeypatch.delattr(os, "memfd_create")
    train(data, tmp_path / "run", "parallel=hogwild", "parallel.data=2").refused("memfd_create", "=mesh")
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="memfd_create"):  # as on a cluster's node
        workers(data, 2)
    workers(data, 1)  # One worker shares nothing.
