"""As a library, distlm leaves its host program as it found it, and ends only what it started."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hydra.core.config_store import ConfigStore

from distlm.parallel.layout import Layout
from distlm.runtime.local_group import LocalGroup, set_up_torch
from distlm.runtime.reaper import reaper

from support import SMALL, made_up_text, train_config


@pytest.mark.cluster
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the host's @hydra.main fails on this Python")
def test_the_host_is_left_as_it_was(tmp_path, store):
    text, data, folder = str(tmp_path / "text.txt"), str(tmp_path / "data"), tmp_path / "cwd"
    Path(text).write_text(made_up_text(300))
    folder.mkdir()

    def train(name, *settings):
        return f"distlm.train({data!r}, {str(tmp_path / name)!r}, *{[*SMALL, 'train.epochs=1', *settings]})"

    calls = {
        "prepare": f"distlm.prepare({text!r}, {data!r})",
        "train": train("one", "parallel.threads=2", "tracking.enabled=true"),
        "load": f"distlm.load({str(tmp_path / 'one')!r}).score('w1 w2')",
        "train on Ray": train("two", "parallel.data=2"),
        "prepare on Ray": f"distlm.prepare({text!r}, {data + '2'!r}, 'workers=2')",
    }
    changes = tmp_path / "changes.json"
    env = os.environ | {"CALLS": json.dumps(calls), "CHANGES": str(changes), "STORE": store}
    host = [sys.executable, Path(__file__).with_name("host.py"), f"hydra.run.dir={tmp_path / 'hydra'}"]
    subprocess.run(host, env=env, cwd=folder, check=True, timeout=600)
    # This exception is documented: a fork that used the threads which scoring has started would hang.
    assert json.loads(changes.read_text()) == {"load": {"torch's threads in a fork": "3 became 1"}}


@pytest.mark.slow
def test_the_settings_of_a_gpu_worker_last_only_while_it_works(monkeypatch):
    def settings(_=None):
        fills = torch.utils.deterministic.fill_uninitialized_memory
        return torch.are_deterministic_algorithms_enabled(), fills, "CUBLAS_WORKSPACE_CONFIG" in os.environ

    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    before, group = settings(), LocalGroup(Layout(device="cuda"))
    group.build(lambda context: set_up_torch(context.layout))
    assert (settings(), group.call(settings), settings()) == (before, [(True, False, True)], before)


def test_the_reaper_ends_only_what_it_was_given_and_waits_for_no_fork(tmp_path):
    with reaper(tmp_path / "scratch") as adopt:
        # Like a fork of the driver, this child holds the reaper's pipe open.
        pipes = [each for each in range(3, 256) if Path(f"/dev/fd/{each}").is_fifo()]
        other = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=pipes)
        given = subprocess.Popen(["sh", "-c", "sleep 60 & echo; wait"], stdout=subprocess.PIPE)
        given.stdout.readline()
        adopt([given])
    with other, given:
        assert (given.wait(), other.poll()) == (-9, None)
        given.communicate(timeout=30)  # The pipe closes when the grandchild has ended too.


def test_a_preset_in_the_hosts_config_store_can_be_chosen(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store(group="model", name="wide", node={"hidden": 777})
    assert train_config("model=wide").model.hidden == 777
