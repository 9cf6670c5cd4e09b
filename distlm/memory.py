"""The memory of this machine, or of its container."""

from contextlib import suppress
from pathlib import Path

import psutil


def total_bytes() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def available_bytes() -> int:
    """What this process may still take."""
    return min(psutil.virtual_memory().available, total_bytes() - psutil.Process().memory_info().rss)
