"""Count the cores and the memory that this process may use, within a container's or a job's limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def local_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [
        *_cgroup_numbers("cpu", "cpu.max"),
        *_cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = [quota // period for quota, period in quotas if quota > 0]
    return max(1, min(cores, *limits, _from_slurm("CPUS_ON_NODE") or cores))


def total_bytes() -> int:
    total = psutil.virtual_memory().total
    limits = [*_cgroup_numbers("memory", "memory.max"), *_cgroup_numbers("memory", "memory.limit_in_bytes")]
    mib = _from_slurm("MEM_PER_NODE") or math.prod(map(_from_slurm, ("MEM_PER_CPU", "CPUS_ON_NODE")))
    return min(total, *(limit for (limit,) in limits), mib * 2**20 or total)


def available_bytes() -> int:
    """Return how much more memory this process may allocate."""
    return min(psutil.virtual_memory().available, total_bytes() - psutil.Process().memory_info().rss)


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
