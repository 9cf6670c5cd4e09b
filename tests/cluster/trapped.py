"""`python trapped.py FOLDER COMMAND...` is distlm, with workers that halt where a test has set a trap.

A trap is a file named PLACE-STEP-RANK. The worker renames it to `sprung`, and waits until that is gone.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

from distlm.cli import main
from distlm.runtime import driver, supervisor
from distlm.runtime.sizing import elastic_layout
from distlm.training import state
from distlm.training.worker import Stretch, Worker

FOLDER = Path(sys.argv[1])


class TrappedWorker(Worker):
    def __init__(self, seat, **arguments):
        super().__init__(seat, **arguments)
        self._rank, self._under_way, honest = seat.rank, 0, state.write_piece

        def write_piece(folder, prefix, name, *rest):
            piece = honest(folder, prefix, name, *rest)
            if not prefix and name == "output":
                self._halt_at("save", int(Path(folder.location).name.split("-")[1]))
            return piece

        state.write_piece = write_piece

    def train(self, steps):
        whole = Stretch([], [])
        for self._under_way in steps:
            self._halt_at("step", self._under_way)
            for column, part in zip(
                whole, super().train(range(self._under_way, self._under_way + 1)), strict=True
            ):
                column += part
        return whole

    def validate(self, batches):
        self._halt_at("validation", self._under_way)
        return super().validate(batches)

    def _halt_at(self, place, step):
        halt_at(f"{place}-{step}-{self._rank}")


def halt_at(name):
    trap, sprung = FOLDER / name, FOLDER / "sprung"
    if trap.exists():
        trap.write_text(json.dumps({"host": socket.gethostname(), "pid": os.getpid()}))
        trap.rename(sprung)
        while sprung.exists():
            time.sleep(0.02)


def counted_layout(*arguments):
    halt_at("count-0-0")
    return elastic_layout(*arguments)


supervisor.elastic_layout = counted_layout
driver.worker_for = TrappedWorker
main(sys.argv[2:])
