import os

import psutil
import pytest

from distlm import machine

GIB = 2**30


@pytest.mark.parametrize(
    ("memberships", "files", "slurm", "cores", "gib"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, {}, 16, 64),
        ("0::/", {"cpu.max": "450000 100000", "memory.max": 3 * GIB}, {}, 4, 3),
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/memory.max": 5 * GIB, "slurm/job_7/step_0/memory.max": "max"},
            {},
            16,
            5,
        ),
        (
            "5:memory:/docker/ab\n4:cpu,cpuacct:/docker/ab\n1:name=systemd:/",
            {
                "memory/memory.limit_in_bytes": 2 * GIB,
                "cpu/cpu.cfs_quota_us": 50000,
                "cpu/cpu.cfs_period_us": 100000,
            },
            {},
            1,
            2,
        ),
        (
            "5:memory:/\n4:cpu:/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
            },
            {},
            16,
            64,
        ),
        ("0::/", {}, {"CPUS_ON_NODE": "8", "MEM_PER_NODE": "7168"}, 8, 7),
        ("0::/", {}, {"CPUS_ON_NODE": "3", "MEM_PER_CPU": "2048"}, 3, 6),
        ("0::/", {}, {"MEM_PER_NODE": "0"}, 16, 64),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, memberships, files, slurm, cores, gib):
    for name, content in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in slurm.items()})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    memory = psutil.virtual_memory()._replace(total=64 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert (machine.local_cores(), machine.total_bytes()) == (cores, gib * GIB)


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Each socket has four cores of two hyperthreads, numbered as Linux does."""
    for cpu in range(16):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
        (tmp_path / f"cpu{cpu}/node{cpu % 8 // 4}").mkdir()
    allowed = list(range(16))
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: allowed.__init__(cpus), raising=False)
    return allowed


def test_the_topology_is_that_of_the_allowed_cpus(two_sockets):
    assert machine.topology() == (16, 8, 2)
    two_sockets[:] = [0, 1, 8, 4]
    assert machine.topology() == (4, 3, 1)
    machine.keep_to_numa_node(1, 2)
    assert two_sockets == [0, 1, 8, 4]


@pytest.mark.parametrize(
    ("worker", "workers", "cpus"),
    [
        (0, 1, range(16)),
        (1, 3, range(16)),
        (1, 2, [4, 5, 6, 7, 12, 13, 14, 15]),
        (1, 4, [0, 1, 2, 3, 8, 9, 10, 11]),
    ],
)
def test_workers_that_fill_the_numa_nodes_evenly_keep_to_them(two_sockets, worker, workers, cpus):
    machine.keep_to_numa_node(worker, workers)
    assert two_sockets == list(cpus)
