"""Collectives between workers on one node, through shared memory.

A member writes its tensor to its own slot, raises its counter, waits for the others' counters, and reads
every slot in rank order. Rounds alternate between two sets of slots: nobody can start round n + 2 before
all have started round n + 1, and so have finished reading round n.

Waiting spins at first. A worker that sleeps at every step wakes late and on a cold cache.
"""

import mmap
import os
import platform
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from distlm.parallel.rendezvous import TIMEOUT, RendezvousStore

_FOLDER = Path("/dev/shm")
_SLOT_BYTES = 2**19
_COUNTER_BYTES = 128  # a cache line each, and the one that is prefetched with it
_SPIN_SECONDS = 0.02


class MemoryLink:
    def __init__(self, memory: mmap.mmap, rank: int, size: int) -> None:
        self._rank, self._round = rank, 0
        self._counters = memoryview(memory)[: size * _COUNTER_BYTES].cast("q")[:: _COUNTER_BYTES // 8]
        slots = torch.frombuffer(memory, dtype=torch.uint8, offset=size * _COUNTER_BYTES)
        self._slots = slots.view(2, size, _SLOT_BYTES)

    @classmethod
    def connect(cls, store: RendezvousStore, rank: int, size: int, node: str) -> "MemoryLink | None":
        """A link for every member, or for none if any of them cannot share the memory."""
        # Counters order the writes before them only where stores become visible in order, as on x86.
        if len(set(store.exchange("node", node, rank, size))) > 1 or platform.machine() != "x86_64":
            return None
        path = _FOLDER / store.exchange("file", f"distlm-{uuid.uuid4().hex}", rank, size)[0]
        length, memory = size * (_COUNTER_BYTES + 2 * _SLOT_BYTES), None
        try:
            with suppress(OSError), open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                os.posix_fallocate(
                    file.fileno(), 0, length
                )  # fails now, not on first use, if there is no room
                memory = mmap.mmap(file.fileno(), length)
                mapped = str(os.fstat(file.fileno())[1:3])
            files = store.exchange("mapped", mapped if memory else f"failed on {rank}", rank, size)
        finally:
            with suppress(OSError):
                path.unlink()  # the memory lasts while it is mapped, so even a kill leaves nothing
        return cls(memory, rank, size) if memory and len(set(files)) == 1 else None

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """It is done on return: there is no transfer to overlap with, only copies by this same core."""
        for part, slots in self._rounds(tensor):
            total = tensor.view(-1)[part]
            torch.add(slots[0], slots[1], out=total)
            for slot in slots[2:]:
                total += slot
        return lambda: None

    def gather(self, tensor: Tensor, stacked: Tensor) -> None:
        for part, slots in self._rounds(tensor):
            stacked.flatten(1)[:, part] = slots

    def _rounds(self, tensor: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each slot-sized part of the flattened tensor, with every member's values for it."""
        flat, length = tensor.view(-1), _SLOT_BYTES // tensor.element_size()
        for start in range(0, len(flat), length):
            part = slice(start, min(start + length, len(flat)))
            self._round += 1
            slots = self._slots[self._round % 2].view(tensor.dtype)[:, : part.stop - start]
            slots[self._rank] = flat[part]
            self._counters[self._rank] = self._round
            self._wait()
            yield part, slots

    def _wait(self) -> None:
        start = time.monotonic()
        while min(self._counters) < self._round:
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            elif waited < TIMEOUT.total_seconds():
                time.sleep(0.0005)
            else:
                raise RuntimeError(f"another worker on this node has not answered for {waited:.0f} s")
