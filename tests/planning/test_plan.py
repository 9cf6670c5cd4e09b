from dataclasses import replace

import numpy as np
import pytest

from distlm.config.compose import Settings
from distlm.config.schema import PlanConfig
from distlm.data.examples import Examples
from distlm.errors import UserError
from distlm.machine import Topology
from distlm.parallel.layout import Layout
from distlm.planning import planner
from distlm.planning.costs import IDLE_WORKER_BYTES, Hardware, Job, Speeds
from distlm.planning.planner import Planner
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.step.step import step_for

from support import distlm, on_mesh, take_step, train_config

ONE_PASS = [
    "softmax=sampled",
    "optimizer.lr=0.012",
    "train.batch_size=16384",
    "train.span=32",
    "train.epochs=1",
]


def zipf(size):
    return 10**7 // np.arange(1, size + 1) + 1


def recommended(size, hardware, gib, *overrides):
    hardware = replace(hardware, node_bytes=gib * 2**30)
    return Planner(Settings(PlanConfig, overrides).load(), zipf(size), hardware, Speeds()).plan()[1]


@pytest.mark.parametrize("softmax", ["exact", "sampled", "tree"])
@pytest.mark.parametrize(("vocab", "data", "sharded"), [(2, 1, False), (1, 3, False), (2, 2, True)])
def test_predicted_traffic_and_memory_are_those_of_a_real_step(softmax, vocab, data, sharded):
    config, counts = (
        train_config("model=mlp9", f"softmax={softmax}", f"parallel.shard_features={sharded}"),
        zipf(30_000),
    )
    counts[0] = 1  # No record ends, so no context is cut short.
    words = np.random.RandomState(0).choice(len(counts), (256, 5), p=counts / counts.sum())

    def work(mesh):
        shard = Shard(config, counts, mesh)
        step = step_for(shard, 1)
        take_step(step, Rate(1, 0.01, 1.0), Examples(words[:, 1:], words[:, 0]))
        held = [tensor for each in shard.parameters for tensor in (each.value, *each.moments.values())]
        held += [
            *getattr(step._back_end._output, "_kept", {}).values(),
            *[shard.output.table.value] * (data > 1 and softmax == "exact"),
        ]
        sent = sum(axis.traffic.bytes for axis in (mesh.vocab, mesh.data, mesh.data.for_indices))
        return sent, sum(each.nbytes for each in held)

    estimate = Job(config, counts).estimate(Layout(vocab, data), Hardware(1, 4), Speeds())
    sent, held = np.mean(on_mesh(vocab, data, work, config), axis=0)
    assert estimate.sent_bytes == pytest.approx(sent, rel=0.1)
    assert held < estimate.memory_bytes - IDLE_WORKER_BYTES < held + 9 * 2**20


@pytest.mark.parametrize("data", [2, 5])
def test_predicted_traffic_counts_the_matrices_way_to_their_updaters(data):
    settings = (
        "model.encoder=deep model.order=8 model.layers=3 softmax=sampled optimizer=muon train.late_rows=true"
    )
    config, counts = train_config(*settings.split()), zipf(300)
    words = np.random.RandomState(0).choice(len(counts), (256, 8), p=counts / counts.sum())

    def work(mesh):
        take_step(
            step := step_for(Shard(config, counts, mesh), 1),
            Rate(1, 0.01, 1.0),
            Examples(words[:, 1:], words[:, 0]),
        )
        step.pending()
        return mesh.data.traffic.bytes + mesh.data.for_indices.traffic.bytes

    estimate = Job(config, counts).estimate(Layout(1, data), Hardware(1, data), Speeds())
    assert estimate.sent_bytes == pytest.approx(np.mean(on_mesh(1, data, work, config)), rel=0.05)


def test_neither_hyperthreads_nor_threads_without_tasks_count():
    def seconds(batch, threads, topology=None):
        job = Job(
            train_config("softmax=sampled", "model.hidden=2048", f"train.batch_size={batch}"), zipf(3000)
        )
        return job.estimate(Layout(1, 1, threads), Hardware(1, threads, topology=topology), Speeds()).seconds

    assert seconds(65_536, 32) < 0.6 * seconds(65_536, 16)
    assert seconds(65_536, 32, Topology(32, 16, 1)) == pytest.approx(seconds(65_536, 16), rel=0.1)
    assert seconds(128, 64) > 0.7 * seconds(128, 8)


@pytest.mark.slow
def test_prices_fitted_to_some_steps_predict_others():
    truth = Speeds().seconds._replace(product=9e-11, rows=4e-9)
    jobs = [
        Job(train_config(f"softmax={softmax}", f"train.batch_size={batch}"), zipf(size))
        for softmax, size, batch in [
            ("exact", 500, 128),
            ("exact", 30_000, 64),
            ("exact", 9000, 1024),
            ("sampled", 9000, 256),
            ("sampled", 9000, 2048),
        ]
    ]
    works = [job.work(Layout()) for job in jobs]
    prices = planner.fit_prices(works, [np.dot(work, truth) for work in works])
    for work in (job.work(Layout(2, 2)) for job in jobs):
        assert np.dot(work, prices) == pytest.approx(np.dot(work, truth), rel=0.1)


@pytest.mark.parametrize(("tokens", "most"), [(10**10, 16_384), (10**7, 2048)])
def test_no_batch_is_recommended_that_leaves_too_few_steps(tokens, most):
    config, counts = Settings(PlanConfig, ONE_PASS).load(), zipf(3000) * tokens // zipf(3000).sum()
    assert Planner(config, counts, Hardware(8, 16), Speeds()).plan()[1]["batch_size"] == most


@pytest.mark.parametrize(
    ("tokens", "settings", "expected"),
    [
        (10**10, ["model.hidden=1024"], {"train.batch_size=16384", "softmax.samples=1024"}),
        (10**6, ONE_PASS, {"train.batch_size=256", "train.span=1", "optimizer.lr=0.003"}),
    ],
)
def test_a_recommended_batch_brings_the_settings_that_it_needs(tokens, settings, expected):
    config, counts = Settings(PlanConfig, settings).load(), zipf(30_000) * tokens // zipf(30_000).sum()
    assert expected <= set(Planner(config, counts, Hardware(8, 16), Speeds()).plan()[1]["overrides"])


@pytest.mark.slow
def test_recommendations():
    tiny = recommended(200, Hardware(1, 2), 16, "model=mlp9")
    assert (tiny["softmax"], tiny["note"].count("extrapolated")) == ("exact", 0)
    assert recommended(100_000, Hardware(1, 2), 16)["softmax"] == "sampled"
    huge = recommended(300_000, Hardware(8, 4), 3, "model.features=2048", "model.order=2")
    assert (huge["workers"], huge["fits"]) == (8, True)
    assert "extrapolated" in huge["note"]
    with pytest.raises(UserError, match="fits no layout"):
        recommended(300_000, Hardware(1, 4), 1)
    with pytest.raises(UserError, match="needs 16 cores"):
        recommended(200, Hardware(1, 4), 16, "parallel.vocab=16")


@pytest.mark.slow
def test_the_command_recommends_settings_that_train_takes(data, monkeypatch):
    monkeypatch.setattr(planner, "_ROUNDS", 1)
    monkeypatch.setattr(planner, "_TURN_SECONDS", 0)
    found = distlm("plan", data, "cluster.nodes=2", "cluster.cores=4", "--json").json()
    assert any("one process" in row["note"] for row in found["predictions"])
    assert train_config(*found["recommended"]["overrides"]).parallel.vocab >= 1
    assert 1 <= found["recommended"]["speed_up"] < 8
    assert "Recommended: softmax=" in distlm("plan", data).ok().out
