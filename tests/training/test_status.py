from types import SimpleNamespace

import pytest

from distlm.parallel.layout import Layout
from distlm.training.metrics import Stepper
from distlm.training.worker import StepResults

from support import distlm, rows, status


def test_status_has_the_recent_loss_and_speed(unbroken):
    found, losses = status(unbroken), [loss for _, loss in rows(unbroken, "loss")]
    assert min(losses) < found["loss"] < max(losses)
    assert (found["seconds_left"], found["waiting_share"]) == (0, None)
    said = distlm("status", unbroken).ok().out
    assert f"loss: {found['loss']:.3f}, at {found['tokens_per_second']:,.0f} tokens/s" in said


def test_the_slowest_node_is_the_one_that_the_others_wait_for():
    group = SimpleNamespace(layout=Layout(1, 3), members=[{"node": name} for name in "abc"])
    found = Stepper(group, None, None, 1)._waiting(
        [StepResults([], [1, 1], each) for each in (0.7, 0.1, 0.7)]
    )
    assert found == {"waiting_share": pytest.approx(0.25), "slowest_node": "b"}
