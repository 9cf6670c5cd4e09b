"""Dense gradients are summed over the data axis in buckets, so that the transfer overlaps with the step."""

from collections.abc import Callable, Sequence

from torch import Tensor

from distlm.model.parameter import Parameter
from distlm.parallel.mesh import Axis

BUCKET_BYTES = 2**21


class Buckets:
    """One buffer holds the gradients in order of arrival, and a bucket is sent as soon as it is full.

    Buckets have a fixed size, since data shards with different numbers of examples cut different tiles.
    """

    def __init__(self, parameters: Sequence[Parameter], like: Tensor, axis: Axis) -> None:
        self._axis = axis
        self._buffer = like.new_zeros(sum(each.value.numel() for each in parameters))
        self._bucket = BUCKET_BYTES // like.element_size()
        self._filled = self._sent = 0
        self._waits: list[Callable[[], None]] = []
        self.gradients: dict[Parameter, Tensor] = {}
        start = 0
        for each in parameters:
            self.gradients[each] = self._buffer[start : start + each.value.numel()].view_as(each.value)
            start += each.value.numel()

    def add(self, parameter: Parameter, block: slice, gradient: Tensor) -> None:
        place = self.gradients[parameter][block]
        if parameter.tied:
            place += gradient
        elif place.copy_(gradient).storage_offset() == self._filled:
            self._filled += place.numel()
            self._send(self._filled - self._filled % self._bucket)

    def finish(self) -> None:
        """Send what is left and wait, after which `gradients` holds the sums."""
        self._send(len(self._buffer))
        for wait in self._waits:
            wait()

    def clear(self) -> None:
        for parameter, gradient in self.gradients.items():
            if parameter.tied:  # An untied parameter's gradient is overwritten instead.
                gradient.zero_()
        self._filled, self._sent, self._waits = 0, 0, []

    def _send(self, stop: int) -> None:
        for start in range(self._sent, stop, self._bucket):
            self._waits.append(self._axis.start_sum(self._buffer[start : min(start + self._bucket, stop)]))
        self._sent = stop
