"""Placement, and the checks before step 1."""

import shutil

import pytest

from drills import SETTINGS, Drill, assert_close
from support import rows, status

EVERY_HOST = ["parallel.vocab=3", "parallel.data=1", "parallel.placement=spread"]


def doctor(cluster, *arguments):
    return cluster.head.distlm("doctor", *arguments, f"ray.address={cluster.address}").finish()


def test_doctor_passes_a_sound_cluster_and_leaves_nothing(cluster, data, tmp_path):
    result = doctor(cluster, data, "--run", tmp_path / "run", "parallel.vocab=4", "parallel.data=1").ok()
    checks = ["resources", "versions", "memory", "data", "run", "collectives"]
    assert [line.split()[:2] for line in result.out.splitlines()] == [["ok", each] for each in checks]
    assert list(tmp_path.iterdir()) == []


def test_too_little_room_or_memory_is_named(cluster, data, tmp_path):
    result = doctor(cluster, "parallel.threads=3", "ray.wait_seconds=1")
    assert result.code == 2
    assert "1 workers of 3 CPUs each, and the cluster has 4 of 4 CPUs free (its largest node" in result.out
    assert "ok      collectives  2 workers on 2 nodes" in result.out

    drill = Drill(cluster, data, tmp_path)
    drill.start("model.features=1000000000").finish().refused("GiB of memory", "distlm plan")


def test_vocabulary_groups_are_not_split_between_nodes(drill, cluster, unbroken):
    cluster.add("c", cpus=3)
    drill.start(layout=["parallel.vocab=2", "parallel.data=3"]).finish().ok()
    nodes = [worker["node"] for worker in status(drill.run)["workers"]]
    assert nodes[0::2] == nodes[1::2]
    assert_close(drill.run, unbroken)


def test_each_fault_of_a_node_is_named(cluster, data, tmp_path):
    private, packages = tmp_path / "private", tmp_path / "packages"
    shutil.copytree(data, private / "data")
    (packages / "numpy-1.0.dist-info").mkdir(parents=True)
    (packages / "numpy-1.0.dist-info/METADATA").write_text("Name: numpy\nVersion: 1.0\n")
    cluster.add(
        "odd",
        env={"PYTHONPATH": str(packages), "GLOO_SOCKET_IFNAME": "lo"},
        prepare=lambda host: host.run("mount", "-t", "tmpfs", "none", private).ok(),
    )
    result = doctor(cluster, private / "data", "--run", private / "run", *EVERY_HOST)
    faults = [line.strip() for line in result.out.splitlines() if line.startswith(" ")]
    expected = ["has numpy 1.0", "cannot read the data", "does not share", "cannot be reached at 127.0.0.1"]
    assert result.code == 2
    for fault, words in zip(faults, expected, strict=True):
        assert fault.startswith(f"odd ({cluster['odd'].address}) {words}")

    drill = Drill(cluster, data, tmp_path)
    drill.start(layout=EVERY_HOST).finish().refused("odd (", "numpy 1.0")
    assert rows(drill.run, "loss") == []


def test_a_node_without_distlm_is_named(cluster, data, tmp_path, without_distlm):
    cluster.add("bare", env=without_distlm)
    Drill(cluster, data, tmp_path).start(layout=EVERY_HOST).finish().refused("bare (", "cannot run distlm")


def test_an_elastic_run_keeps_off_a_bad_node_that_joins(drill, cluster, unbroken):
    drill.trap("step", 30, rank=0)
    drill.start("parallel.threads=2", layout=["parallel.data=1", "parallel.max_workers=3"])
    drill.caught()
    cluster.add("odd", env={"GLOO_SOCKET_IFNAME": "missing0"})
    cluster.await_free_cpus(0, of=6)
    drill.release()
    result = drill.driver.finish().ok()
    assert "there is no interface missing0" in result.err
    assert {worker["node"] for worker in status(drill.run)["workers"]} == {"a", "b"}
    assert_close(drill.run, unbroken)


@pytest.mark.usefixtures("no_actor_left")
def test_an_empty_cluster_is_asked_for_room(hosts, data, tmp_path, unbroken):
    hosts.start_head()
    layout = ["parallel.vocab=2", "parallel.data=1", "ray.wait_seconds=200", "ray.address=auto"]
    driver = hosts.head.distlm("train", data, "--run", tmp_path / "run", *SETTINGS, *layout)
    driver.says("the cluster has 0 of 0 CPUs free; waiting up to 200 s")
    driver.until(lambda: "{'CPU': 1.0} * 2 (PACK): 1+ pending" in hosts.head.run("ray", "status").out)
    hosts.add("a", "b")
    driver.finish().ok()
    assert_close(tmp_path / "run", unbroken)


def test_an_elastic_run_counts_again_when_a_slot_is_taken_first(drill, cluster, unbroken):
    drill.trap("count", 0, rank=0)
    drill.start(layout=["parallel.data=1", "parallel.max_workers=4"])
    drill.caught()
    rival = "import ray, time; ray.init(); ray.util.placement_group([{'CPU': 2}]).wait(); print('mine')"
    cluster.head.start("python", "-uc", f"{rival}; time.sleep(999)").says("mine")
    drill.release()
    drill.driver.finish().ok()
    assert (len(status(drill.run)["workers"]), status(drill.run)["restarts"]) == (2, 0)
    assert_close(drill.run, unbroken)
    cluster.power_off()
