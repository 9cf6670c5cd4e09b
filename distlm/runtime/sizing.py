"""The layout for a run, where the user has not fixed it."""

import os
from contextlib import suppress
from pathlib import Path

from distlm.config.schema import ParallelConfig
from distlm.errors import UserError
from distlm.parallel.layout import Layout

# With fewer rows, the work that every shard repeats and the exchange outweigh its share of the softmax.
_FEWEST_ROWS = 4096


def local_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def check_layout(config: ParallelConfig, vocab_size: int) -> None:
    if config.vocab is not None and config.vocab > vocab_size:
        raise UserError(f"parallel.vocab={config.vocab} is more shards than the {vocab_size} words; lower it")


def choose_layout(config: ParallelConfig, vocab_size: int, cores: int, local: bool) -> Layout:
    """Cores go to vocabulary shards first. On one machine, those left over become threads."""
    room = cores // (config.data * (config.threads or 1))
    vocab = config.vocab or max(1, min(room, vocab_size // _FEWEST_ROWS))
    spare = max(1, min(cores // (vocab * config.data), 4)) if local else 1
    return Layout(vocab, config.data, config.threads or spare)
