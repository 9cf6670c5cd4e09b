"""A training run that a test can halt at an exact place."""

import json
import sys
from pathlib import Path

import pytest

from hosts import Running
from support import SMALL, checkpoints, rows, tensors

SETTINGS = [each for each in SMALL if not each.startswith(("parallel.vocab", "parallel.data"))]
SETTINGS += ["checkpoint.every_steps=20", "recovery.silence_seconds=8"]
TWO_HOSTS = ["parallel.vocab=2", "parallel.data=1", "parallel.placement=spread"]


class Drill:
    def __init__(self, cluster, data, folder, run=None):
        """Without a cluster it trains on this host."""
        self._cluster, self._data, self._traps, self.run = (
            cluster,
            data,
            folder / "traps",
            run or folder / "run",
        )
        self._traps.mkdir()

    def start(self, *overrides, layout=TWO_HOSTS, host="head"):
        program = [sys.executable, Path(__file__).with_name("trapped.py"), self._traps]
        command = [*program, "train", self._data, "--run", self.run, *SETTINGS, *layout, *overrides]
        if self._cluster:
            self.driver = self._cluster[host].start(*command, f"ray.address={self._cluster.address}")
        else:
            self.driver = Running(command)
        return self.driver

    def trap(self, place, step, rank=1):
        (self._traps / f"{place}-{step}-{rank}").touch()

    def default_to_every_core(self):
        """A model as small as the drill's would otherwise get one worker."""
        (self._traps / "every-core").touch()

    def caught(self):
        """The host and the process of the next worker to halt."""
        self.driver.until((self._traps / "sprung").exists)
        worker = json.loads((self._traps / "sprung").read_text())
        return self._cluster and self._cluster[worker["host"]], worker["pid"]

    def release(self):
        (self._traps / "sprung").unlink()

    def signal_worker(self, number):
        host, pid = self.caught()
        host.signal(pid, number)
        self.release()
        return host


def assert_same(run, reference):
    for key in ("loss", "valid_perplexity"):
        assert rows(run, key) == rows(reference, key)
    assert tensors(checkpoints(run)[-1]) == tensors(checkpoints(reference)[-1])
    assert tensors(run / "best") == tensors(reference / "best")


def assert_close(run, reference):
    for key in ("loss", "valid_perplexity"):
        assert [step for step, _ in rows(run, key)] == [step for step, _ in rows(reference, key)]
        assert dict(rows(run, key)) == pytest.approx(dict(rows(reference, key)), rel=1e-5)
