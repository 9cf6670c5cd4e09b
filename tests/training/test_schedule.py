import math

import pytest

from distlm.training.schedule import Schedule

from support import train_config


def validations(schedule):
    return [step for step in range(schedule.total_steps + 1) if schedule.validates_at(step)]


def test_validation_ends_each_epoch_and_cuts_long_ones():
    config = train_config("train.epochs=2", "train.batch_size=100000")
    assert validations(Schedule(config, 950_000)) == [10, 20]
    assert validations(Schedule(config, 7_000_000)) == [24, 48, 70, 94, 118, 140]
    config.validation.every_steps = 4
    assert validations(Schedule(config, 950_000)) == [4, 8, 10, 12, 16, 20]


@pytest.mark.parametrize("tokens", [100_000, 3_000_000])
def test_the_default_decay_fades_a_weight_over_one_epoch(tokens):
    schedule = Schedule(
        train_config("optimizer.schedule=inverse", "optimizer.slowdown=0", "optimizer.warmup_steps=0"), tokens
    )
    faded = math.prod(schedule.rate(step).shrink for step in range(1, schedule.epoch_steps + 1))
    assert faded == pytest.approx(1 / math.e, rel=0.01)
