import math

import numpy as np
import pytest

from distlm.step.schedule import Schedule
from distlm.training.loop import ValidationSchedule

from support import train_config


def validations(config, tokens):
    schedule = ValidationSchedule(config, np.ones(1000), tokens, 10_000)
    return [step for step in range(Schedule(config, tokens).total_steps + 1) if schedule.is_at(step)]


def test_validation_ends_each_epoch_and_cuts_long_ones():
    config = train_config("train.epochs=2", "train.batch_size=100000")
    assert validations(config, 950_000) == [10, 20]
    assert validations(config, 7_000_000) == [24, 48, 70, 94, 118, 140]
    config.validation.every_steps = 4
    assert validations(config, 950_000) == [4, 8, 10, 12, 16, 20]


@pytest.mark.parametrize("softmax", ["exact", "sampled"])
@pytest.mark.parametrize(
    ("words", "tokens"), [(17_906, 800_000), (274_833, 6_400_000), (70_000, 53_000_000), (3 * 10**6, 10**9)]
)
def test_by_default_validation_takes_under_a_tenth_of_the_operations(softmax, words, tokens):
    config = train_config(f"softmax={softmax}", "train.batch_size=32768", "train.epochs=1")
    schedule = ValidationSchedule(config, np.ones(words), tokens, tokens // 2)
    times = sum(map(schedule.is_at, range(Schedule(config, tokens).total_steps + 1)))
    validating = times * schedule.tokens * 2 * (640 + words) * 128
    training = tokens * 6 * (640 + (512 if softmax == "sampled" else words)) * 128
    assert times >= 1 and schedule.tokens > 5000
    assert validating < 0.1 * (validating + training)


def test_a_validation_size_that_the_user_sets_is_kept():
    config = train_config("softmax=sampled", "validation.max_tokens=150000")
    assert ValidationSchedule(config, np.ones(17_906), 800_000, 200_000).tokens == 150_000


@pytest.mark.parametrize("tokens", [100_000, 3_000_000])
def test_the_default_decay_fades_a_weight_over_one_epoch(tokens):
    schedule = Schedule(
        train_config("optimizer.schedule=inverse", "optimizer.slowdown=0", "optimizer.warmup_steps=0"), tokens
    )
    faded = math.prod(schedule.rate(step).shrink for step in range(1, schedule.epoch_steps + 1))
    assert faded == pytest.approx(1 / math.e, rel=0.01)
