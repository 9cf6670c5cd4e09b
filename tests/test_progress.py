"""The training meter tells how long a run will take."""

import pytest

from distlm import progress


@pytest.fixture
def announcements(monkeypatch):
    """Train in stretches of half a second, and return all that is said apart from the lines of progress."""
    said = []
    monkeypatch.setattr(progress.log, "info", lambda text, *values: said.append(text % values))

    def announcements(stretches, total, overhead=0.0, forecasts=True):
        meter, done = progress.TrainingMeter(total, total, overhead, forecasts), 0
        for steps in stretches:
            meter.trained(range(done + 1, done + steps + 1), 1.0, 512, 0.5)
            done += steps
        return [line for line in said if not line.startswith("step ")]

    return announcements


def test_a_slow_start_does_not_lengthen_the_forecast(announcements):
    stretches = [5] * 12 + [10] * 100  # After 15 s, 15,000 steps are left, at 20 a second.
    assert announcements(stretches, 15_240, overhead=0.2) == [
        "expect this run to take about 15m more",
    ]


def test_a_short_run_gets_an_early_forecast(announcements):
    assert announcements([10] * 40, 480) == ["expect this run to take about 20s more"]


def test_a_long_runs_forecast_waits_for_the_speed_to_settle(announcements):
    assert announcements([10] * 6, 15_000) == []


def test_a_run_with_a_budget_gets_no_forecast(announcements):
    assert announcements([10] * 40, 15_000, forecasts=False) == []
