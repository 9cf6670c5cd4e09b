"""Runs on real Ray actors."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import psutil
import pytest

import drills
from support import (
    ENDLESS,
    SMALL,
    Command,
    checkpoints,
    distlm,
    files,
    made_up_text,
    perplexity,
    rows,
    status,
    tensors,
    train,
    wait_until,
)

pytestmark = pytest.mark.cluster

_TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
node = dict(num_cpus=2, object_store_memory=100 * 2**20)
cluster.add_node(include_dashboard=False, **node)
cluster.add_node(**node)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    """Two Ray nodes of two CPUs, so that larger meshes use both gloo and shared memory."""
    env = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as scratch,
        subprocess.Popen(
            [sys.executable, "-c", _TWO_NODES], env=env | {"RAY_TMPDIR": scratch}, **pipes
        ) as cluster,
    ):
        address = next(line for line in cluster.stdout if line.startswith("address")).split()[1]

        @contextmanager
        def joining():
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("RAY_AUTH_MODE", "token")
                patch.setenv("RAY_AUTH_TOKEN", env["RAY_AUTH_TOKEN"])
                yield address

        yield joining


@pytest.fixture(scope="module")
def on_cluster(data, cluster):
    def train_there(run, vocab, shards, *overrides):
        with cluster() as address, chdir(run.parent):  # which is not the workers' working folder
            layout = [f"parallel.vocab={vocab}", f"parallel.data={shards}", f"ray.address={address}"]
            return train(data, run.name, *layout, *overrides)

    return train_there


def assert_close(run, unbroken, steps=None):
    assert dict(rows(run, "loss")) == pytest.approx(dict(rows(unbroken, "loss")[:steps]), rel=1e-5)


@pytest.fixture(scope="module")
def two_by_two(on_cluster, tmp_path_factory):
    run = tmp_path_factory.mktemp("mesh") / "run"
    on_cluster(run, 2, 2).ok()
    return run


def test_a_full_mesh_gives_the_same_run_as_one_worker(two_by_two, unbroken):
    assert_close(two_by_two, unbroken)
    expected = dict(rows(unbroken, "valid_perplexity"))
    assert dict(rows(two_by_two, "valid_perplexity")) == pytest.approx(expected, rel=1e-5)
    found = status(two_by_two)
    assert (found["layout"]["vocab"], found["layout"]["data"]) == (2, 2)
    assert [worker["rank"] for worker in found["workers"]] == [0, 1, 2, 3]
    assert len({worker["pid"] for worker in found["workers"]}) == 4
    wait_until(lambda: not any(psutil.pid_exists(worker["pid"]) for worker in found["workers"]))


def test_a_mesh_resumes_bit_for_bit(on_cluster, two_by_two, tmp_path):
    on_cluster(tmp_path / "run", 2, 2, "train.max_steps=45").ok()
    on_cluster(tmp_path / "run", 2, 2).ok()
    assert rows(tmp_path / "run", "loss") == rows(two_by_two, "loss")
    assert tensors(checkpoints(tmp_path / "run")[-1]) == tensors(checkpoints(two_by_two)[-1])


def test_data_shards_agree_and_vocabulary_shards_resume_them(on_cluster, unbroken, tmp_path):
    on_cluster(tmp_path / "run", 1, 2, "train.max_steps=100").ok()
    assert_close(tmp_path / "run", unbroken, 100)
    on_cluster(tmp_path / "run", 3, 1).ok()
    assert_close(tmp_path / "run", unbroken)


def test_uneven_vocabulary_shards_agree_and_one_worker_resumes_them(on_cluster, data, unbroken, tmp_path):
    on_cluster(tmp_path / "run", 3, 1, "train.max_steps=100").ok()
    assert_close(tmp_path / "run", unbroken, 100)
    train(data, tmp_path / "run").ok()
    assert_close(tmp_path / "run", unbroken)


@pytest.mark.parametrize(
    ("softmax", "sharding"),
    [(["softmax=sampled", "softmax.samples=20"], []), ([], ["parallel.shard_features=true"])],
    ids=["sampled", "exact"],
)
def test_features_divided_between_nodes_keep_the_guarantees(on_cluster, data, tmp_path, softmax, sharding):
    """Sampling divides them unasked. Under the exact softmax it takes a setting."""
    run = tmp_path / "run"
    train(data, tmp_path / "alone", *softmax).ok()
    train(data, run, *softmax, "train.max_steps=30").ok()
    on_cluster(run, 2, 1, *softmax, *sharding, "parallel.placement=spread", "train.max_steps=100").ok()
    assert len({worker["node_id"] for worker in status(run)["workers"]}) == 2
    assert len(list(checkpoints(run)[-1].glob("features-*"))) == 2
    train(data, run, *softmax).ok()
    assert_close(run, tmp_path / "alone")


def test_workers_that_cannot_import_a_plugin_say_so(on_cluster, tmp_path, plugin):
    """The cluster was started without the plugin's folder on its path."""
    on_cluster(tmp_path / "run", 1, 2, "model.encoder=residual").refused("plugin residual", "every node")


def test_hogwild_shares_a_node_learns_and_resumes_on_any_layout(on_cluster, data, unbroken, tmp_path):
    run = tmp_path / "run"
    result = on_cluster(run, 1, 2, "parallel=hogwild", "train.max_steps=50").ok()
    assert "not reproducible" in result.err
    assert len({worker["node_id"] for worker in status(run)["workers"]}) == 1
    train(data, run, "train.max_steps=70").ok()
    assert "resuming from step 70" in on_cluster(run, 1, 2, "parallel=hogwild").ok().err
    assert dict(rows(run, "loss")) == pytest.approx(dict(rows(unbroken, "loss")), rel=0.1)
    assert dict(rows(run, "valid_perplexity")) == pytest.approx(
        dict(rows(unbroken, "valid_perplexity")), rel=0.1
    )
    assert perplexity(run, data, "--split", "valid") == pytest.approx(rows(run, "valid_perplexity")[-1][1])


@pytest.mark.parametrize(("kind", "vocab", "shards"), [("neural", 3, 1), ("mixture", 2, 2)])
def test_eval_on_a_mesh_agrees_with_one_process(cluster, models, data, kind, vocab, shards):
    with cluster() as address:
        layout = [f"parallel.vocab={vocab}", f"parallel.data={shards}", f"ray.address={address}"]
        found = distlm("eval", models[kind], data, "--json", *layout).json()
    assert found == pytest.approx(distlm("eval", models[kind], data, "--json").json(), rel=1e-5)


def test_files_scored_by_tasks_are_those_of_one_process(cluster, models, tmp_path):
    for seed in range(3):
        (tmp_path / f"{seed}.txt").write_text(made_up_text(50, seed))
    with cluster() as address:
        for out, where in (("there", f"ray.address={address}"), ("here", "workers=1")):
            distlm("score", models["mixture"], tmp_path / "*.txt", "--out", tmp_path / out, where).ok()
    assert files(tmp_path / "there") == files(tmp_path / "here")


_OWN_RAY = """
import sys, distlm, ray
ray.init(sys.argv[1])
assert distlm.train(*sys.argv[2:])["workers"][0]["node_id"]
assert ray.is_initialized()
"""


def test_a_program_that_has_joined_a_cluster_trains_there_and_stays_in_it(cluster, data, unbroken, tmp_path):
    with cluster() as address:
        subprocess.run([sys.executable, "-c", _OWN_RAY, address, data, tmp_path, *SMALL], check=True)
    assert_close(tmp_path, unbroken)


def test_a_run_recovers_from_a_killed_worker_while_its_data_is_away(data, unbroken, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    drill = drills.Drill(None, copy, tmp_path)
    drill.trap("step", 50, rank=1)
    driver = drill.start(layout=["parallel.vocab=2", "parallel.data=1"])
    try:
        _, pid = drill.caught()
        away = copy.rename(tmp_path / "away")
        os.kill(pid, signal.SIGKILL)
        drill.release()
        driver.says("trying again")
        away.rename(copy)
        result = driver.finish().ok()
    finally:
        driver.process.kill()
    assert re.search(r"worker 1 on .* died; restarting \(1 of 3\)", result.err)
    assert "resuming from step" in result.err
    assert (status(drill.run)["state"], status(drill.run)["restarts"]) == ("finished", 1)
    drills.assert_close(drill.run, unbroken)


_FAILING = """
import sys
from distlm.cli import main
from distlm.training import run
from distlm.training.worker import Worker

class Failing(Worker):
    def train(self, steps):
        if self._mesh.vocab.rank == 1:
            self.mistake_of_ours()
        return super().train(steps)

    def mistake_of_ours(self):
        raise KeyError("s3://name:secret@bucket")

run.worker_for = Failing
main(sys.argv[1:])
"""


def test_a_workers_traceback_is_kept_and_shown_on_request(cluster, data, tmp_path):
    with cluster() as address:
        settings = [*SMALL, "parallel.vocab=2", "recovery.max_restarts=1", f"ray.address={address}"]
        command = [sys.executable, "-c", _FAILING, "train", data, "--run", tmp_path, *settings]
        said = subprocess.run(command, env=os.environ | {"DISTLM_DEBUG": "1"}, capture_output=True, text=True)
    kept = [each.read_text() for each in (tmp_path / "failures").iterdir()]
    assert (said.returncode, len(kept), said.stderr.count("in mistake_of_ours")) == (1, 2, 2)
    assert all("in mistake_of_ours" in each and "secret@" not in each for each in [*kept, said.stderr])
    assert re.match("error: worker 1 on .* failed with KeyError", said.stderr.splitlines()[-1])


def test_a_cluster_that_is_too_small_is_waited_for_without_spinning(on_cluster, tmp_path, monkeypatch):
    import ray

    asked, table = [], ray.util.placement_group_table
    monkeypatch.setattr(ray.util, "placement_group_table", lambda group: asked.append(1) or table(group))
    on_cluster(tmp_path / "run", 5, 1, "ray.wait_seconds=0.5").refused("5 workers", "of 4 CPUs")
    assert 0 < len(asked) < 60


def test_a_signal_saves_and_a_dead_worker_is_named_and_nothing_is_left(data, tmp_path):
    run = tmp_path / "run"
    arguments = ["train", data, "--run", run, *SMALL, *ENDLESS, "parallel.vocab=2"]
    with Command(*arguments) as command:
        wait_until(lambda: len(rows(run, "loss")) > 10)
        assert len(command.descendants()) > 4
        scratch = Path(
            next(each for each in command.descendants() if each.name() == "raylet").environ()["HOME"]
        )
        for number in (signal.SIGINT, signal.SIGTERM):  # to the whole group, as a terminal and `timeout` do
            os.killpg(command.process.pid, number)
        result = command.finish()
        assert (result.code, command.descendants(), scratch.exists()) == (75, [], False), result.err
    step = rows(run, "loss")[-1][0]
    assert (status(run)["state"], status(run)["step"]) == ("paused", step)
    assert checkpoints(run)[-1].name.startswith(f"step-{step:010}")

    with Command(*arguments, "recovery.max_restarts=0") as command:
        workers = wait_until(lambda: len(rows(run, "loss")) > step and status(run)["workers"])
        os.kill(workers[1]["pid"], signal.SIGKILL)
        result = command.finish()
        assert (result.code, command.descendants()) == (1, [])
    assert f"resuming from step {step:,}" in result.err
    assert "worker 1" in result.err.splitlines()[-1]
    assert status(run)["state"] == "failed"


def test_a_killed_driver_takes_its_ray_and_its_shared_memory_with_it(data, tmp_path):
    layout = ["parallel=hogwild", "parallel.data=2"]
    with Command("train", data, "--run", tmp_path, *SMALL, *ENDLESS, *layout) as command:
        wait_until(lambda: rows(tmp_path, "loss"))
        assert len(command.descendants()) > 4
        for worker in status(tmp_path)["workers"]:  # memory without a name goes with its last process
            assert "/memfd:distlm (deleted)" in Path(f"/proc/{worker['pid']}/maps").read_text()
        command.process.kill()
        wait_until(lambda: not command.descendants(), 30)
