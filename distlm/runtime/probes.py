"""These tasks look at a node from inside. They import little, so that they start quickly."""

import time

import psutil

_BUSY_SHARE = 0.02  # Ray's own threads use less than this share of a core in a process that is stuck.


def answer() -> None:
    """Do nothing, which shows that the node can run a task."""


def is_stalled(pid: int, seconds: float) -> bool:
    """Watch a process for a while, and say whether it has neither computed nor waited for a core."""
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    is_idle = sum(process.cpu_times()[:2]) - before < _BUSY_SHARE * seconds
    return is_idle and process.status() != psutil.STATUS_RUNNING
