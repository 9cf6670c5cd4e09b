"""An elementwise kernel is made from a NumPy formula, which is also its reference.

It takes its outputs first and then the formula's arguments. They broadcast as in NumPy, and an output may
be one of the inputs.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from distlm.kernels.language import Floats, loop, spans
from distlm.kernels.library import Kernel

Formula = Callable[..., Any]

NORM_EPSILON = 1e-6


def elementwise(outputs: int = 1) -> Callable[[Formula], Kernel]:
    def declare(formula: Formula) -> Kernel:
        def results(*inputs: Any) -> tuple[Any, ...]:
            return formula(*inputs) if outputs > 1 else (formula(*inputs),)

        def reference(*arrays: Any) -> None:
            for out, result in zip(arrays, results(*map(np.array, arrays[outputs:])), strict=False):
                out[...] = result

        def emit(*arrays: Floats) -> None:
            for row in loop(0, arrays[0].rows):
                for span in spans(arrays[0].columns, 16):
                    inputs = (each.broadcast(row, span) for each in arrays[outputs:])
                    for out, result in zip(arrays, results(*inputs), strict=False):
                        out[row, span] = result

        kinds = [Floats] * (outputs + len(inspect.signature(formula).parameters))
        return Kernel(formula.__name__, kinds, emit, reference)

    return declare


@elementwise()
def copy(values: Any) -> Any:
    return values


@elementwise()
def times(left: Any, right: Any) -> Any:
    return left * right


@elementwise()
def plus_product(term: Any, left: Any, right: Any) -> Any:
    return term + left * right


@elementwise()
def shifted_exp(values: Any, shift: Any, factor: Any) -> Any:
    return np.exp(values - shift) * factor


@elementwise()
def tanh(values: Any) -> Any:
    return np.tanh(values)


@elementwise()
def tanh_backward(grad_a: Any, a: Any) -> Any:
    return grad_a * (1 - a * a)


@elementwise()
def relu_squared(values: Any) -> Any:
    positive = np.maximum(values, 0)
    return positive * positive


@elementwise()
def relu_squared_backward(grad_out: Any, values: Any) -> Any:
    return 2 * grad_out * np.maximum(values, 0)


@elementwise()
def norm_scale(sum_of_squares: Any, width: Any) -> Any:
    """Return the factor that gives a row a root mean square of 1."""
    return 1 / np.sqrt(sum_of_squares / width + NORM_EPSILON)


@elementwise(outputs=3)
def highway(a: Any, transform_input: Any, gate_input: Any) -> Any:
    """Return a highway layer's output, its transform and its gate, which is sigmoid(gate_input - 1)."""
    transform, gate = np.tanh(transform_input), 0.5 + 0.5 * np.tanh(0.5 * gate_input - 0.5)
    return a + gate * (transform - a), transform, gate


@elementwise(outputs=3)
def highway_backward(grad_out: Any, a: Any, transform: Any, gate: Any) -> Any:
    """Return the gradients on the three arguments of `highway`."""
    grad_a = grad_out * (1 - gate)
    return grad_a, grad_out * gate * (1 - transform * transform), grad_a * gate * (transform - a)


@elementwise(outputs=3)
def cross_entropy(
    total: Any, shift: Any, target: Any, weight: Any, penalty: Any, target_is_apart: Any
) -> Any:
    """Return the loss log s - target, where s = total * exp(shift), and two gradients.

    They are those of weight * (loss + penalty * (log s)^2), on `total` and on the target's logit. If
    `target_is_apart` is 1, the latter includes the path through the target's own term in `total`.
    """
    log_total = np.log(total)
    grad_total = weight * (1 + 2 * penalty * (log_total + shift)) / total
    own_term = np.exp((target - shift) * target_is_apart) * target_is_apart
    return log_total + (shift - target), grad_total, grad_total * own_term - weight
