"""A GPU takes a step as one CUDA graph, because launching its operations one by one would take longer.

Once steps have had inputs of the same shapes a few times, one is captured. From then on, a step of those
shapes only refills the inputs and replays the graph. Within it, `torch.compile` has fused the network's
passes over its activations, which would otherwise take longer than its products.
"""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Work = Callable[[], None]
Capture = Callable[[Work], Work]
"""This records some work without running it, and returns a function that runs it."""
Fuse = Callable[[Callable[..., Any]], Callable[..., Any]]

_REHEARSALS = 3  # torch sets up libraries and workspaces on first use, which a graph cannot record.
_MOST_GRAPHS, _MOST_SHAPES = 16, 256

log = logging.getLogger(__name__)


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """If the compiler fails, as it does without a C compiler, torch warns and runs the function as it is."""
    compiled = torch.compile(function, dynamic=False)
    from torch._functorch.config import patch

    compiled = patch(force_non_lazy_backward_lowering=True)(compiled)  # Its failure is then caught too.
    return torch._dynamo.config.patch(suppress_errors=True, recompile_limit=_MOST_SHAPES)(compiled)


def cuda_capture() -> Capture:
    pool = torch.cuda.graph_pool_handle()  # The graphs run one at a time, so they can share their memory.

    def capture(work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # Other threads copy tensors.
            work()
        return graph.replay

    return capture


class Graphs:
    """Without a `capture`, every step runs plainly."""

    def __init__(self, capture: Capture | None, device: torch.device) -> None:
        self._capture, self._device = capture, device
        self._seen = Counter[tuple[torch.Size, ...]]()
        self._graphs: dict[tuple[torch.Size, ...], tuple[Work, list[Tensor]]] = {}

    def run(self, work: Callable[[list[Tensor]], None], inputs: list[Tensor]) -> None:
        """Do some work on the device's copies of the inputs."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes in self._graphs:
            replay, places = self._graphs[shapes]
            for place, tensor in zip(places, inputs, strict=True):
                place.copy_(tensor, non_blocking=True)
            return replay()

        places = [tensor.to(self._device, non_blocking=True) for tensor in inputs]
        replay = partial(work, places)
        if len(self._seen) > _MOST_SHAPES:
            self._seen.clear()
        self._seen[shapes] += 1
        if self._capture and self._seen[shapes] > _REHEARSALS and len(self._graphs) < _MOST_GRAPHS:
            try:
                replay = self._capture(replay)
                self._graphs[shapes] = replay, places
            except RuntimeError as error:
                self._capture, cause = None, str(error).partition("\n")[0]
                log.warning("the step cannot be captured as a CUDA graph (%s), so it will be slower", cause)
        return replay()
