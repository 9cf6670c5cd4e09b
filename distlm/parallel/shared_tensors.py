"""Memory that the workers on one node all read and write.

It is a file without a name, which the others open through the first worker's descriptor. So it lasts only
as long as a worker does, however they end, and the size of /dev/shm does not limit it.
"""

import errno
import fcntl
import itertools
import mmap
import os
import socket
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from distlm.errors import UserError
from distlm.parallel.mesh import RendezvousStore, WorkerContext

_ALIGNMENT = 128
_PASSING_FAULTS = errno.EMFILE, errno.ENFILE, errno.ENOMEM


def check_shared_memory() -> None:
    """Refuse Hogwild on a system, such as macOS or a strict sandbox, that cannot share a nameless file."""
    try:
        with open(os.memfd_create("distlm"), "rb") as file, open(_path_of(file.fileno()), "rb"):
            pass
    except (AttributeError, OSError) as error:
        if getattr(error, "errno", None) in _PASSING_FAULTS:
            raise
        lack = f"Linux's memfd_create and /proc, which {socket.gethostname()} or its build of Python lacks"
        raise UserError(f"parallel=hogwild needs {lack}; use parallel=mesh") from error


def _path_of(file: int) -> str:
    return f"/proc/{os.getpid()}/fd/{file}"


class SharedTensors:
    def __init__(self, context: WorkerContext, tensors: Sequence[Tensor]) -> None:
        """`self.tensors` are the shared ones. They start as the first worker's `tensors`."""
        assert context.rendezvous is not None
        store = RendezvousStore(context.rendezvous, "shared/")
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors]
        edges = list(itertools.accumulate(sizes, initial=_ALIGNMENT))
        if context.rank == 0:
            self._file = os.memfd_create("distlm")
            os.posix_fallocate(self._file, 0, edges[-1])
            store.set("file", _path_of(self._file))
        else:
            self._file = os.open(store.get("file"), os.O_RDWR)
        weakref.finalize(self, os.close, self._file)

        memory = mmap.mmap(self._file, edges[-1])
        self._next = memoryview(memory)[:8].cast("q")
        self.tensors = [
            torch.frombuffer(memory, dtype=each.dtype, count=each.numel(), offset=start).view_as(each)
            for each, start in zip(tensors, edges, strict=False)
        ]
        if context.rank == 0:
            for shared, own in zip(self.tensors, tensors, strict=True):
                shared.copy_(own)
        store.barrier("ready", context.rank, context.layout.workers)

    def forget_claims(self) -> None:
        """Let the numbers start again. No worker may be claiming one meanwhile."""
        self._next[0] = 0

    def claim(self, numbers: range) -> int | None:
        """The first of `numbers` that no worker has had. Later calls must have later ranges."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            if (number := max(self._next[0], numbers.start)) >= numbers.stop:
                return None
            self._next[0] = number + 1
            return number
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
