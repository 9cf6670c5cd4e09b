import numpy as np
import pytest

from distlm.errors import UserError
from distlm.machine import Topology
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.layouts import LayoutChooser, least_layout

from support import train_config


def chosen(vocab_size, hardware, *overrides):
    job = LayoutChooser(train_config("model=mlp9", *overrides), 10**7 // np.arange(1, vocab_size + 1))
    return job.default_layout(hardware)


@pytest.mark.parametrize(
    ("vocab_size", "hardware", "overrides", "layout"),
    [
        (17_906, Hardware(1, 2), [], Layout(1, 1, 2)),
        (17_906, Hardware(1, 1), [], Layout(1, 1, 1)),
        (100, Hardware(1, 2), ["train.batch_size=8"], Layout(1, 1, 1)),
        (500, Hardware(1, 2), ["parallel.vocab=3"], Layout(3, 1, 1)),
        (1_000_000, Hardware(1, 8), ["parallel.data=2", "parallel.threads=1"], Layout(4, 2, 1)),
        (1_000_000, Hardware(1, 8), ["softmax=sampled", "parallel.shard_features=true"], Layout(1, 1, 8)),
        (1_000_000, Hardware(8, 16), ["softmax=sampled", "train.batch_size=524288"], Layout(1, 8, 16)),
        (
            50_000,
            Hardware(3, 96, topology=Topology(96, 96, 2)),
            ["softmax=sampled", "train.batch_size=524288", "model.hidden=4096"],
            Layout(1, 6, 48),
        ),
        (
            50_000,
            Hardware(1, 64, topology=Topology(64, 32, 2)),
            ["softmax=sampled", "train.batch_size=524288", "model.hidden=4096"],
            Layout(1, 2, 32),
        ),
        (1_000_000, Hardware(4, 4), ["parallel.threads=4"], Layout(4, 1, 4)),
    ],
)
def test_the_default_layout_suits_the_job_and_the_cores(vocab_size, hardware, overrides, layout):
    assert chosen(vocab_size, hardware, *overrides) == layout


def test_a_slow_link_keeps_a_small_job_on_one_node():
    assert chosen(17_906, Hardware(8, 8, link_gbps=0.1)).cores <= 8


@pytest.mark.parametrize(
    ("vocab_size", "settings", "gpus"),
    [
        (17_906, "", 1),
        (1_000_000, "softmax=sampled train.batch_size=8192", 1),
        (1_000_000, "train.batch_size=4096", 4),
        (1_000_000, "parallel.shard_features=true", 4),
        (2_000_000, "softmax=sampled model.features=512 model.hidden=512", 2),
    ],
)
def test_further_gpus_are_taken_only_for_work_or_for_memory(vocab_size, settings, gpus):
    layout = chosen(vocab_size, Hardware(1, 24, gpus=4), "device=cuda", *settings.split())
    assert (layout.workers, layout.threads, layout.device) == (gpus, 6, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("softmax", ["exact", "sampled", "tree"])
def test_three_million_words_on_sixteen_cores_take_one_copy_of_the_tables(softmax):
    job = LayoutChooser(train_config(f"softmax={softmax}"), 10**9 // np.arange(1, 3_000_001))
    hardware = Hardware(1, 16, node_bytes=16 * 2**30)
    assert job.node_bytes(job.default_layout(hardware), hardware) < 10.5 * 2**30


@pytest.mark.slow
def test_a_model_that_one_node_cannot_hold_is_spread_even_over_a_slow_link():
    job = LayoutChooser(train_config("softmax=sampled"), 10**9 // np.arange(1, 3_000_001))
    assert job.default_layout(Hardware(4, 4, 0.1)).workers == 1
    assert job.default_layout(Hardware(4, 4, 0.1, 4 * 2**30)) == Layout(1, 4, 4)


@pytest.mark.parametrize(
    ("fixed", "slots", "shape"),
    [("parallel.vocab=2", 7, (2, 3)), ("parallel.data=3", 99, (2, 3)), ("parallel.data=1", 1, (3, 1))],
)
def test_an_elastic_layout_is_the_largest_within_its_bounds(fixed, slots, shape):
    job = LayoutChooser(
        train_config(fixed, "parallel.min_workers=3", "parallel.max_workers=8"), np.ones(1000)
    )
    layout = job.default_layout(Hardware(1, slots))
    assert (layout.vocab, layout.data) == shape


@pytest.mark.parametrize(
    "settings",
    ["min_workers=2", "max_workers=4 vocab=2 data=2", "max_workers=3 vocab=4", "max_workers=1 min_workers=2"],
)
def test_elastic_bounds_that_make_no_sense_are_refused(settings):
    with pytest.raises(UserError, match="max_workers"):
        train_config(*(f"parallel.{each}" for each in settings.split()))


@pytest.mark.parametrize(("fixed", "shape"), [("vocab=2", (2, 3)), ("data=3", (2, 3)), ("threads=1", (5, 1))])
def test_doctor_without_data_checks_the_least_elastic_layout(fixed, shape):
    layout = least_layout(
        train_config("parallel.min_workers=5", "parallel.max_workers=9", f"parallel.{fixed}")
    )
    assert (layout.vocab, layout.data) == shape
