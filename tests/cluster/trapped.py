"""`python trapped.py FOLDER COMMAND...` is distlm, with workers that halt where a test has set a trap.

A trap is a file named PLACE-STEP-RANK, in which STEP may be `any`. The worker renames it to `sprung`, and
waits until that is gone.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

from distlm.cli import main
from distlm.parallel.layout import Layout
from distlm.planning.layouts import LayoutChooser
from distlm.training import run, state
from distlm.training.worker import StepResults, Worker

FOLDER = Path(sys.argv[1])


class TrappedWorker(Worker):
    def __init__(self, context, **arguments):
        super().__init__(context, **arguments)
        self._rank, self._under_way, honest = context.rank, 0, state.write_piece

        def write_piece(folder, prefix, name, *rest, **options):
            piece = honest(folder, prefix, name, *rest, **options)
            if not prefix and name == "output":
                self._halt_at("save", int(Path(folder.location).name.split("-")[1]))
            return piece

        state.write_piece = write_piece

    def train(self, steps):
        parts = []
        for self._under_way in steps:
            self._halt_at("step", self._under_way)
            parts.append(super().train(range(self._under_way, self._under_way + 1)))
        losses, seconds, waited = zip(*parts, strict=True)
        return StepResults([each for (each,) in losses], [each for (each,) in seconds], sum(waited))

    def validate(self, batches):
        self._halt_at("validation", self._under_way)
        return super().validate(batches)

    def _halt_at(self, place, step):
        halt_at(f"{place}-{step}-{self._rank}")
        halt_at(f"{place}-any-{self._rank}")


def halt_at(name):
    trap, sprung = FOLDER / name, FOLDER / "sprung"
    if trap.exists():
        trap.write_text(json.dumps({"host": socket.gethostname(), "pid": os.getpid()}))
        trap.rename(sprung)
        while sprung.exists():
            time.sleep(0.02)


def counted_layout(*arguments):
    if sys._getframe(1).f_code.co_name == "_elastic_group":
        halt_at("count-0-0")
    return elastic_layout(*arguments)


elastic_layout, LayoutChooser.elastic_layout = LayoutChooser.elastic_layout, counted_layout
if (FOLDER / "every-core").exists():
    LayoutChooser.default_layout = lambda _, hardware: Layout(hardware.slots(1))
run.worker_for = TrappedWorker
main(sys.argv[2:])
