"""Count the cores and the memory that this process may use, within a container's or a job's limits."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def local_cores() -> int:
    """Count as the operating system and Ray do, for which each hyperthread is a core."""
    cores = len(_allowed_cpus())
    quotas = [
        *_cgroup_numbers("cpu", "cpu.max"),
        *_cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = [quota // period for quota, period in quotas if quota > 0]
    return max(1, min(cores, *limits, _from_slurm("CPUS_ON_NODE") or cores))


class Topology(NamedTuple):
    threads: int
    physical_cores: int
    numa_nodes: int


def topology() -> Topology:
    cpus = _allowed_cpus()
    cores = _cpus_by("topology/thread_siblings_list", Path.read_text) if _CPUS.exists() else cpus
    return Topology(len(cpus), len(cores), len(_numa_nodes()))


def keep_to_numa_node(worker: int, workers: int) -> None:
    """Keep this thread and those that it starts on one NUMA node, if a machine's workers fill all evenly."""
    if len(nodes := _numa_nodes()) > 1 and workers % len(nodes) == 0:
        os.sched_setaffinity(0, nodes[worker * len(nodes) // workers])


def total_bytes() -> int:
    total = psutil.virtual_memory().total
    limits = [*_cgroup_numbers("memory", "memory.max"), *_cgroup_numbers("memory", "memory.limit_in_bytes")]
    mib = _from_slurm("MEM_PER_NODE") or math.prod(map(_from_slurm, ("MEM_PER_CPU", "CPUS_ON_NODE")))
    return min(total, *(limit for (limit,) in limits), mib * 2**20 or total)


def available_bytes() -> int:
    """Return how much more memory this process may allocate."""
    return min(psutil.virtual_memory().available, total_bytes() - psutil.Process().memory_info().rss)


def _allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _numa_nodes() -> list[list[int]]:
    """Return the CPUs of each NUMA node. Unequal ones count as one, since all workers have equal shares."""
    nodes = _cpus_by("node[0-9]*", lambda link: link.name)
    return nodes if len(set(map(len, nodes))) == 1 else [_allowed_cpus()]


def _cpus_by(pattern: str, key: Callable[[Path], str]) -> list[list[int]]:
    groups = defaultdict(list)
    for cpu in _allowed_cpus():
        groups[tuple(map(key, (_CPUS / f"cpu{cpu}").glob(pattern)))].append(cpu)
    return list(groups.values())


def _from_slurm(name: str) -> int:
    """Return one of the numbers that Slurm gives a job, or 0. Not every cluster enforces them by cgroups."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _cgroup_numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in some files of this process's cgroup, and of each one above it that has them.

    Version 1 of cgroups has a tree for each controller, and version 2 has one tree for all.
    """
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with suppress(OSError, ValueError):  # The file is absent, or says "max".
                    folder = _CGROUPS / (controllers and controller) / level
                    yield [int(word) for file in files for word in (folder / file).read_text().split()]
