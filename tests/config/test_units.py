import random

import pytest

from distlm.config.values import as_time, seconds_in

from support import distlm, train_config


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("1.5", 1.5),
        ("60s", 60),
        ("10m", 600),
        ("10min", 600),
        ("1h30m", 5400),
        ("2d", 172_800),
        ("0.5h", 1800),
    ],
)
def test_every_time_setting_takes_units(text, seconds):
    keys = (
        "train.budget",
        "train.max_time",
        "checkpoint.every_seconds",
        "recovery.silence_seconds",
        "ray.wait_seconds",
    )
    config = train_config(*(f"{key}={text}" for key in keys))
    assert {getattr(getattr(config, key.split(".")[0]), key.split(".")[1]) for key in keys} == {seconds}


@pytest.mark.parametrize(
    ("text", "count"), [("7", 7), ("500k", 500_000), ("1.1M", 1_100_000), ("2B", 2 * 10**9), ("1e6", 10**6)]
)
def test_counts_take_units(text, count):
    assert train_config(f"train.tokens={text}").train.tokens == count


def test_a_time_as_it_is_printed_can_be_typed():
    for seconds in (10 ** random.Random(seed).uniform(-1, 8) for seed in range(300)):
        assert seconds_in("key", as_time(seconds)) == pytest.approx(seconds, rel=0.25)


@pytest.mark.parametrize(
    "override",
    [
        *(
            f"train.budget={each}"
            for each in ("0", "-5m", "10x", "m", "10M", "inf", "nan", "true", "''", "[1]", "1e308", "1h30")
        ),
        *(f"train.tokens={each}" for each in ("0", "1.5", "10m", "inf", "nan", "1e30", "M")),
        "ray.wait_seconds=null",
    ],
)
def test_bad_values_get_one_line_before_anything_starts(data, tmp_path, override):
    distlm("train", data, "--run", tmp_path / "run", override).refused(override.partition("=")[0])
    distlm("train", "--cfg", "job", override).refused(override.partition("=")[0])
    assert not (tmp_path / "run").exists()
