"""`make soak`: one run through 200 faults of mixed kinds must end on the bits of an unbroken run.

SEED chooses the faults and their moments, and FAULTS their number.
"""

import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil

from drills import Drill, assert_same
from support import ENDLESS, LATE, checkpoints, rows, status, wait_until

SETTINGS = [
    *ENDLESS,
    *LATE,
    "checkpoint.every_steps=50",
    "recovery.max_restarts=20",
    "recovery.silence_seconds=5",
]
SETTINGS += ["parallel.threads=2", "ray.wait_seconds=180"]  # Each worker fills a host, so ranks stay apart.
LAYOUT = ["parallel.vocab=1", "parallel.data=2"]


class Faults:
    """Each method that `SHARES` names does one kind of harm to a run that is training."""

    def __init__(self, cluster, drill, data, chance):
        self.cluster, self.drill, self.data, self.chance = cluster, drill, data, chance
        self.start()

    def start(self, *overrides):
        self.driver = self.drill.start(*SETTINGS, *overrides, layout=LAYOUT)

    def said(self, text):
        return self.driver.err.count(text)

    def await_progress(self):
        self.driver.says("training for")
        last = self.driver.until(lambda: (self.drill.run / "metrics.jsonl").exists() and self.size())
        self.driver.until(lambda: self.size() > last)
        time.sleep(self.chance.uniform(0, 0.5))

    def size(self):
        return (self.drill.run / "metrics.jsonl").stat().st_size

    def restarted_by(self, harm):
        before = self.said("training for")
        harm()
        self.driver.until(lambda: self.said("training for") > before)

    def at_trap(self, place, harm):
        """Halt a worker at its next step, save or validation, and do the harm there."""
        self.drill.trap(place, "any", self.chance.randrange(2))
        host, pid = self.drill.caught()
        self.restarted_by(lambda: (harm(host, pid), self.drill.release()))

    def kill(self, host, pid):
        host.signal(pid, signal.SIGKILL)

    def kill_at_any_moment(self):
        workers = self.driver.until(lambda: self.settled_workers())
        self.restarted_by(
            lambda: self.kill(self.cluster[(one := self.chance.choice(workers))["node"]], one["pid"])
        )

    def settled_workers(self):
        """The status lags by up to a second, and may still name the last group."""
        since = time.time()
        wait_until(lambda: status(self.drill.run)["heartbeat"] > since)
        return status(self.drill.run)["workers"]

    def kill_in_a_save(self):
        self.at_trap("save", self.kill)

    def kill_in_a_validation(self):
        self.at_trap("validation", self.kill)

    def kill_in_a_recovery(self):
        def twice(host, pid):
            before = self.said("restarting")
            self.kill(host, pid)
            self.driver.until(lambda: self.said("restarting") > before)
            time.sleep(self.chance.uniform(0, 0.5))
            with suppress(psutil.Error):
                self.chance.choice(wait_until(self.cluster.actors)).kill()

        self.at_trap("step", twice)
        time.sleep(1)  # The second victim may have been training already.
        self.driver.until(lambda: self.driver.err.rfind("training for") > self.driver.err.rfind("restarting"))

    def freeze(self):
        self.at_trap(self.chance.choice(["step", "save"]), lambda host, pid: host.signal(pid, signal.SIGSTOP))

    def damage_a_checkpoint(self):
        def damage(host, pid):
            if len(whole := checkpoints(self.drill.run)) > 1 and not (whole[0] / "spoilt").exists():
                (whole[-1] / "spoilt").touch()
                piece = self.chance.choice(sorted(whole[-1].glob("*.safetensors")))
                piece.write_bytes(piece.read_bytes()[:-3])
            self.kill(host, pid)

        self.at_trap("save", damage)

    def cut_the_link(self):
        def cut(host, pid):
            before = self.said("restarting")
            for name in "ab":
                self.cluster[name].isolate(True)
            self.drill.release()
            self.driver.until(lambda: self.said("restarting") > before)
            for name in "ab":
                self.cluster[name].isolate(False)

        self.drill.trap("step", "any", 0)
        self.restarted_by(lambda: cut(*self.drill.caught()))

    def hide_the_data(self):
        shard = self.chance.choice([self.data, self.data / "train-00000.parquet"])
        away = shard.rename(shard.with_suffix(".away"))
        self.at_trap("step", lambda host, pid: (self.kill(host, pid), time.sleep(3), away.rename(shard)))

    def lose_a_node(self):
        self.at_trap(
            self.chance.choice(["step", "save"]),
            lambda host, _: (host.power_off(), self.cluster.add(host.name)),
        )

    def signal_the_driver(self, number=signal.SIGTERM):
        self.settled_workers()
        self.cluster.head.signal(status(self.drill.run)["writer"]["pid"], number)
        assert (self.driver.finish().code == 75) == (number == signal.SIGTERM), self.driver.err
        self.start()

    def kill_the_driver(self):
        self.signal_the_driver(signal.SIGKILL)


SHARES = {
    Faults.kill_at_any_moment: 52,
    Faults.kill_in_a_save: 40,
    Faults.kill_in_a_validation: 20,
    Faults.kill_in_a_recovery: 30,
    Faults.damage_a_checkpoint: 14,
    Faults.freeze: 14,
    Faults.hide_the_data: 8,
    Faults.cut_the_link: 6,
    Faults.signal_the_driver: 6,
    Faults.kill_the_driver: 6,
    Faults.lose_a_node: 4,
}


def test_two_hundred_faults(cluster, data, tmp_path_factory):
    chance, kinds = random.Random(int(os.environ.get("SEED", "0"))), list(Counter(SHARES).elements())
    copy = shutil.copytree(data, tmp_path_factory.mktemp("copy") / "data")
    drill = Drill(cluster, copy, tmp_path_factory.mktemp("soaked"))
    faults, started = Faults(cluster, drill, copy, chance), time.monotonic()
    for number, kind in enumerate(chance.sample(kinds, int(os.environ.get("FAULTS", len(kinds)))), 1):
        faults.await_progress()
        kind(faults)
        print(f"{number}: {kind.__name__}, after {time.monotonic() - started:.0f} s", flush=True)
    faults.await_progress()
    faults.settled_workers()
    cluster.head.signal(status(drill.run)["writer"]["pid"], signal.SIGTERM)
    assert faults.driver.finish().code == 75

    end = f"train.max_steps={rows(drill.run, 'loss')[-1][0] + 100}"
    faults.start(end)
    faults.driver.finish().ok()
    unbroken = Drill(cluster, copy, tmp_path_factory.mktemp("unbroken"))
    unbroken.start(*SETTINGS, end, layout=LAYOUT).finish(3600).ok()
    print(f"{end}, with {status(drill.run)['restarts']} restarts")
    assert_same(drill.run, unbroken.run)
