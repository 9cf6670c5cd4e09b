"""A GPU takes a step as one CUDA graph, because launching its operations one by one would take longer.

A step has two parts. The first does the index arithmetic on the host, and sends the results to the device.
The second is device work alone. Once that has had inputs of the same shapes a few times, it is captured, and
from then on a step only refills the inputs and replays the graph.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from distlm.model.devices import graph_input

DeviceWork = Callable[[], Tensor]

_REHEARSALS = 3  # torch sets up libraries and workspaces on first use, which a graph cannot record.
_REPLAYS_TO_PAY = 100

log = logging.getLogger(__name__)


def capture_on_cuda(work: DeviceWork) -> DeviceWork:
    """Record the work without running it, and return a function that runs it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # A checkpoint may be copying weights.
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class StepGraph:
    def __init__(self, capture: Callable[[DeviceWork], DeviceWork] = capture_on_cuda) -> None:
        self._capture, self._can_capture = capture, True
        self._inputs: list[Tensor] = []
        self._filled, self._alike, self._rehearsals = 0, 0, _REHEARSALS
        self._replay: DeviceWork | None = None

    def run(self, prepare: Callable[[], DeviceWork]) -> Tensor:
        """Take a step. `prepare` is its first part, and returns the second."""
        token, self._filled = graph_input.set(self._fill), 0
        try:
            work = prepare()
        finally:
            graph_input.reset(token)
        self._alike += 1
        if self._can_capture and not self._replay and self._alike > self._rehearsals:
            try:
                self._replay = self._capture(work)
            except RuntimeError as error:
                self._can_capture, cause = False, str(error).partition("\n")[0]
                log.warning("the step cannot be captured as a CUDA graph (%s), so it will be slower", cause)
        return self._replay().clone() if self._replay else work()

    def _fill(self, values: Tensor, device: torch.device) -> Tensor:
        at, self._filled = self._filled, self._filled + 1
        kept = self._inputs[at] if at < len(self._inputs) else None
        if kept is None or (kept.shape, kept.dtype) != (values.shape, values.dtype):
            # An epoch's last batch is short, for example, and the graph is captured again after it.
            self._inputs[at:] = [torch.empty(values.shape, dtype=values.dtype, device=device)]
            if self._replay and self._alike < self._rehearsals + _REPLAYS_TO_PAY:
                self._rehearsals *= 2  # Shapes that keep changing must not cause one capture after another.
            self._replay, self._alike = None, 0
        return self._inputs[at].copy_(values, non_blocking=True)
