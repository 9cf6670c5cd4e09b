"""A worker changes torch's global settings. One in the caller's process has them only while it works."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch

from distlm.environment import variables
from distlm.errors import OutOfMemory
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import WorkerContext
from distlm.runtime.group import Result

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"


def set_up_torch(layout: Layout) -> None:
    """Give this process the global settings that a worker needs."""
    torch.set_num_threads(layout.threads)
    if layout.device == "cuda":
        # Atomic additions would round differently from run to run, and between copies of the encoder.
        os.environ.setdefault(_CUBLAS, ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


class _TorchSettings(NamedTuple):
    """These are the global settings of torch that a worker changes or relies on, with their defaults."""

    threads: int
    has_gradients: bool = True
    dtype: torch.dtype = torch.float32
    is_deterministic: bool = False
    only_warns: bool = False
    fills_memory: bool = True

    @classmethod
    def current(cls) -> Self:
        return cls(
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        )

    def swap_in(self) -> Self:
        """Apply these settings, and return the ones that they replace."""
        before = self.current()
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(self.has_gradients)
        torch.set_default_dtype(self.dtype)
        if (self.is_deterministic, self.only_warns) != (before.is_deterministic, before.only_warns):
            # The first such call imports torch's compiler, which takes seconds.
            torch.use_deterministic_algorithms(self.is_deterministic, warn_only=self.only_warns)
        torch.utils.deterministic.fill_uninitialized_memory = self.fills_memory  # type: ignore[attr-defined]
        return before


class LocalGroup:
    """This group is a single worker in the calling process."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._torch = layout, _TorchSettings(layout.threads)
        self._cublas = os.environ.get(_CUBLAS)
        self.members = [{"rank": 0, "node": socket.gethostname(), "pid": os.getpid()}]

    def build(self, make: Callable[[WorkerContext], Any]) -> "LocalGroup":
        with self._as_worker():
            self._worker = make(WorkerContext(self.layout))
        return self

    def call(self, action: Callable[[Any], Result]) -> list[Result]:
        with self._as_worker():
            return [action(self._worker)]

    @contextmanager
    def _as_worker(self) -> Iterator[None]:
        """Give torch the worker's settings in place of the caller's, and explain a shortage of memory."""
        callers = self._torch.swap_in()
        try:
            with variables({_CUBLAS: self._cublas}):
                yield
                self._cublas = os.environ.get(_CUBLAS)
        except (MemoryError, RuntimeError) as error:
            if shortage := OutOfMemory.behind(error, "the worker"):
                raise shortage from error
            raise
        finally:
            self._torch = callers.swap_in()
