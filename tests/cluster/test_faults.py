"""Each fault ends with the unbroken run."""

import shutil
import signal
import time

import pytest

from drills import Drill, assert_close, assert_same
from support import checkpoints, rows, status, tensors, wait_until

pytestmark = pytest.mark.usefixtures("on_two_hosts")


def saved_step(run):
    return (status(run)["checkpoint"] or {}).get("step")


def test_two_hosts_give_the_run_of_one_process(on_two_hosts, unbroken):
    assert_close(on_two_hosts, unbroken)
    assert {worker["node"] for worker in status(on_two_hosts)["workers"]} == {"a", "b"}
    assert status(on_two_hosts)["slowest_node"] in "ab" and 0 < status(on_two_hosts)["waiting_share"] < 1


@pytest.mark.parametrize(
    ("place", "step", "rank"), [("step", 7, 0), ("validation", None, 1), ("save", 60, 1)]
)
def test_a_killed_worker(drill, on_two_hosts, place, step, rank):
    drill.trap(place, step or rows(on_two_hosts, "valid_perplexity")[0][0], rank)
    drill.start()
    host = drill.signal_worker(signal.SIGKILL)
    result = drill.driver.finish().ok()
    assert f"worker {rank} on {host.name} ({host.address}) died; restarting (1 of 3)" in result.err
    assert "raylet" not in result.out + result.err
    assert status(drill.run)["restarts"] == 1
    assert_same(drill.run, on_two_hosts)
    assert sorted((drill.run / "checkpoints").iterdir()) == checkpoints(drill.run)


def test_a_frozen_worker(drill, on_two_hosts):
    drill.trap("step", 50)
    drill.start()
    host = drill.signal_worker(signal.SIGSTOP)
    result = drill.driver.finish().ok()
    assert f"worker 1 on {host.name} ({host.address}) has not answered" in result.err
    assert "is not computing" in result.err
    assert_same(drill.run, on_two_hosts)


def test_spares_take_over_unless_they_have_failed_too(drill, cluster, on_two_hosts):
    def pids(processes):
        return {each.pid for each in processes}

    drill.trap("step", 10)
    drill.trap("step", 130)
    drill.start()
    drill.caught()
    workers = pids(cluster.actors())
    time.sleep(10)
    drill.release()
    drill.caught()
    wait_until(lambda: len(cluster.actors()) == 4)
    whole, broken = (
        next(each for each in cluster[name].actors() if each.pid not in workers) for name in "ab"
    )
    broken.kill()
    drill.trap("step", 135)
    drill.signal_worker(signal.SIGKILL)
    drill.caught()
    assert whole.is_running() and not workers & pids(cluster.actors())
    drill.release()
    drill.driver.finish().ok()
    assert status(drill.run)["restarts"] == 1
    assert_same(drill.run, on_two_hosts)


def test_restarts_are_bounded_and_counted_afresh_after_a_checkpoint(drill, on_two_hosts):
    for step, rank in ((30, 0), (70, 1), (71, 0)):
        drill.trap("step", step, rank)
    drill.start("recovery.max_restarts=1")
    for _ in range(3):
        drill.signal_worker(signal.SIGKILL)
    result = drill.driver.finish()
    assert result.code == 1
    assert result.err.count("restarting (1 of 1)") == 2
    assert result.err.splitlines()[-1].startswith("error: worker 1 on ")
    assert (status(drill.run)["state"], status(drill.run)["restarts"]) == ("failed", 2)


def test_a_lost_node_is_waited_for(drill, cluster, on_two_hosts):
    whole_hosts = ["parallel.vocab=2", "parallel.data=1"]
    drill.trap("step", 50)
    drill.start("ray.wait_seconds=120", "parallel.threads=2", layout=whole_hosts)
    host, _ = drill.caught()
    host.power_off()
    drill.release()
    drill.driver.says("has 2 of 2 CPUs free")
    cluster.add(host.name)
    assert f"worker 1 on {host.name} ({host.address})" in drill.driver.finish().ok().err
    assert_close(drill.run, on_two_hosts)


def test_a_layout_that_was_not_chosen_goes_on_without_a_lost_node(drill, cluster, unbroken):
    drill.trap("step", 50)
    drill.default_to_every_core()
    drill.start("ray.wait_seconds=10", layout=[])
    host, _ = drill.caught()
    before = len(wait_until(lambda: status(drill.run)["workers"]))
    host.power_off()
    drill.release()
    try:
        assert "going on with those that are left" in drill.driver.finish().ok().err
    finally:
        cluster.add(host.name)
    assert (before, len(status(drill.run)["workers"])) == (4, 2)
    assert_close(drill.run, unbroken)


def test_a_link_cut_between_workers(drill, cluster, on_two_hosts):
    drill.trap("step", 50)
    drill.start()
    drill.caught()
    try:
        for name in "ab":
            cluster[name].isolate(True)
        drill.release()
        drill.driver.says("restarting")
    finally:
        for name in "ab":
            cluster[name].isolate(False)
    assert "a link between" in drill.driver.finish().ok().err
    assert_same(drill.run, on_two_hosts)


def test_an_elastic_run_shrinks_and_grows(drill, cluster, unbroken):
    def layout():
        return tuple(status(drill.run)["layout"][axis] for axis in ("vocab", "data"))

    drill.trap("step", 30, rank=3)
    drill.trap("step", 70, rank=0)
    drill.start(layout=["parallel.vocab=2", "parallel.min_workers=2", "parallel.max_workers=4"])
    host, _ = drill.caught()
    wait_until(lambda: len(status(drill.run)["workers"]) == 4)
    host.power_off()
    drill.release()

    drill.caught()
    wait_until(lambda: layout() == (2, 1))
    cluster.add(host.name)
    cluster.await_free_cpus(0, of=4)
    drill.release()
    result = drill.driver.finish().ok()
    assert "room for more workers" in result.err
    assert (layout(), status(drill.run)["restarts"]) == ((2, 2), 1)
    assert_close(drill.run, unbroken)


def test_a_killed_driver_leaves_no_actor_and_a_second_driver_is_refused(drill, cluster, on_two_hosts):
    drill.trap("step", 50)
    first = drill.start()
    drill.caught()
    drill.start(host="a").finish().refused("is being trained by", "on head")
    assert len(cluster.actors()) >= 2

    cluster.head.signal(status(drill.run)["writer"]["pid"], signal.SIGKILL)
    first.finish()
    wait_until(lambda: not cluster.actors(), 30)
    drill.release()
    assert "resuming from step" in drill.start().finish().ok().err
    assert_same(drill.run, on_two_hosts)


def test_a_lost_head(drill, cluster, on_two_hosts):
    drill.trap("step", 50)
    driver = drill.start(host="a")
    drill.caught()
    cluster.head.power_off()
    assert driver.finish().code == 1
    wait_until(lambda: not cluster.actors())
    drill.release()

    cluster.start_head()
    cluster.add("a", "b")
    assert "resuming from step" in drill.start().finish().ok().err
    assert_same(drill.run, on_two_hosts)


def test_signals_and_the_time_limit_lose_nothing(drill, cluster, on_two_hosts):
    for step, number in ((25, signal.SIGTERM), (65, signal.SIGUSR1)):
        drill.trap("step", step)
        drill.start()
        drill.caught()
        cluster.head.signal(status(drill.run)["writer"]["pid"], number)
        drill.release()
        assert drill.driver.finish().code == 75
        assert saved_step(drill.run) == rows(drill.run, "loss")[-1][0] >= step
    before = saved_step(drill.run)
    drill.start("train.max_time=0.1").finish().ok()
    assert (status(drill.run)["state"], saved_step(drill.run)) == ("paused", before + 1)
    drill.start().finish().ok()
    assert status(drill.run)["restarts"] == 0
    assert_same(drill.run, on_two_hosts)


@pytest.mark.parametrize(
    "damage", [lambda old: old[:-9], lambda old: old[:-1] + bytes([old[-1] ^ 1])], ids=["cut", "flip"]
)
def test_a_restart_falls_back_from_a_damaged_shard(drill, on_two_hosts, damage):
    drill.trap("save", 60)
    drill.start()
    drill.caught()
    piece = max(checkpoints(drill.run)[-1].glob("output-*"))
    piece.write_bytes(damage(piece.read_bytes()))
    drill.signal_worker(signal.SIGKILL)
    result = drill.driver.finish().ok()
    assert f"{piece.name} is damaged" in result.err
    assert "falling back to the checkpoint of step 20" in result.err
    assert_same(drill.run, on_two_hosts)


def test_a_full_disk(cluster, data, small_disk, tmp_path, on_two_hosts):
    drill = Drill(cluster, data, tmp_path, small_disk / "run")
    drill.trap("save", 60)
    drill.start()
    drill.caught()
    earlier = checkpoints(drill.run)[-1]
    content = tensors(earlier)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2**21))
    drill.release()
    result = drill.driver.finish()
    assert (result.code, "restarting" in result.err) == (1, False)
    assert result.err.splitlines()[-1].startswith("error: the disk is full")
    assert (checkpoints(drill.run)[-1], tensors(earlier)) == (earlier, content)

    (small_disk / "filler").unlink()
    assert "resuming from step 40" in drill.start().finish().ok().err
    assert_same(drill.run, on_two_hosts)


def test_a_users_mistake_in_a_worker_is_not_retried(cluster, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    (copy / "train-00000.parquet").write_bytes(b"not Parquet")
    drill = Drill(cluster, copy, tmp_path)
    result = drill.start().finish()
    assert (result.code, status(drill.run)["restarts"]) == (2, 0)
    assert "train-00000.parquet is missing or damaged" in result.err.splitlines()[-1]
