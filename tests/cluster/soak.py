"""`make soak`: one run through 20 kills of a random worker at a random moment. SEED chooses them."""

import os
import random
import signal
import time

from drills import Drill, assert_same
from support import rows, status, wait_until

KILLS = 20
LONG = ["train.epochs=25", "train.patience=null", "checkpoint.every_steps=50", "recovery.max_restarts=20"]


def test_twenty_kills(cluster, drill, data, tmp_path_factory):
    chance = random.Random(int(os.environ.get("SEED", "0")))
    unbroken = Drill(cluster, data, tmp_path_factory.mktemp("unbroken"))
    unbroken.start(*LONG).finish(900).ok()
    span = rows(unbroken.run, "train_seconds")[-1][1] / KILLS

    driver = drill.start(*LONG)
    driver.until((drill.run / "status.json").exists)
    for kill in range(KILLS):
        wait_until(lambda done=kill: (now := status(drill.run))["restarts"] == done and now["workers"])
        time.sleep(chance.uniform(0, span))
        worker = chance.choice(status(drill.run)["workers"])
        cluster[worker["node"]].signal(worker["pid"], signal.SIGKILL)
    driver.finish(900).ok()
    assert status(drill.run)["restarts"] == KILLS
    assert_same(drill.run, unbroken.run)
