"""This module wraps a benchmark's worker so that it also reports on its memory, and describes its machine."""

import platform
import re
import resource
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from distlm import __version__
from distlm.kernels import library
from distlm.kernels.products import multiply
from distlm.kernels.scratch import padded
from distlm.kernels.tape import Tape
from distlm.machine import local_cores, total_bytes
from distlm.model.devices import calls_a_second, product_rate
from distlm.parallel.mesh import WorkerContext

_CACHED_SHAPE = 96, 128, 256


class Probe:
    def __init__(self, context: WorkerContext, make: Callable[[WorkerContext], Any]) -> None:
        self._device, self._threads = context.layout.device, context.layout.threads
        library.load()
        self._idle_bytes = psutil.Process().memory_info().rss
        self._worker = make(context)
        self.train, self.traffic = self._worker.train, self._worker.traffic

    def totals(self) -> tuple[Any, ...]:
        """Return the bytes sent so far, the seconds spent in collectives, and the process's CPU seconds."""
        return *self.traffic(), time.process_time()

    def memory(self) -> tuple[int, int]:
        """Return the peak bytes so far, and the bytes in use before the worker was built."""
        if self._device == "cuda":
            return torch.cuda.max_memory_allocated(), 0
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak * (1 if sys.platform == "darwin" else 1024), self._idle_bytes

    def product_rates(self, precision: str) -> tuple[float, float]:
        """Return the FLOP/s of the faster of the trainer's product and `torch.mm`, then of the latter."""
        own = kernel_rate(self._threads) if self._device == "cpu" and precision != "bfloat16" else 0
        torch.set_num_threads(self._threads)
        plain = product_rate(self._device, "float32")
        return max(own or product_rate(self._device, precision), plain), plain


def machine(device: str) -> dict[str, Any]:
    """Describe the hardware that this process may use, and its software."""
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "processor": name[1] if name else platform.processor(),
        "vector_unit": torch.backends.cpu.get_cpu_capability(),
        "cores": local_cores(),
        "memory_gib": round(total_bytes() / 2**30),
        **({"gpu": torch.cuda.get_device_name()} if device == "cuda" else {}),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "ray": metadata.version("ray"),
        "distlm": __version__,
    }


def kernel_rate(threads: int) -> float:
    """Time the product kernel at its best, on matrices that stay in each core's cache."""
    tape, (rows, depth, columns), repeats = Tape(), _CACHED_SHAPE, 20
    for _ in range(tasks := 8 * threads):
        matrices = padded(rows, columns), padded(rows, depth), padded(depth, columns)
        for matrix in matrices:
            matrix[...] = np.random.default_rng(0).random(matrix.shape)
        with tape.task():
            for _ in range(repeats):
                multiply(*matrices)
    return 2 * rows * depth * columns * repeats * tasks * calls_a_second(lambda: tape.run(threads))
