"""Count the cores and the memory of this machine, or of its container."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def local_cores() -> int:
    """Return the number of cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def total_bytes() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def available_bytes() -> int:
    """Return how much more memory this process may allocate."""
    return min(psutil.virtual_memory().available, total_bytes() - psutil.Process().memory_info().rss)
