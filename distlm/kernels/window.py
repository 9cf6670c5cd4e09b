"""These kernels score with a network of one tanh layer by look-ups alone, from n-gram rows of 8 bits."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from distlm.kernels.language import (
    BYTE,
    CACHE_LINE,
    FLOAT,
    Arrays,
    Bytes,
    Floats,
    Integers,
    Span,
    Value,
    Variable,
    loop,
    minimum,
    multiply_add,
    select,
    tanh,
    when,
)
from distlm.kernels.library import kernel
from distlm.kernels.rows import SUM_LANES

PACKED_STEP = 1 / 32
"""A packed number is a multiple of this."""

_AHEAD = 6
_MOST_PLACES = 256


def packed_sums(pieces: Sequence[np.ndarray], rows: np.ndarray, width: int) -> np.ndarray:
    """Sum each example's packed rows. The table's rows are dealt in turn to the flat `pieces`."""
    found = np.zeros((*rows.shape, width), np.int8)
    for number, piece in enumerate(pieces):
        is_here = rows % len(pieces) == number
        found[is_here] = piece.reshape(-1, width)[rows[is_here] // len(pieces)]
    return found.sum(1, np.float32) * np.float32(PACKED_STEP)


def _window_logits(out: np.ndarray, words: np.ndarray, targets: np.ndarray, *tables: np.ndarray) -> None:
    (common, rare, outputs, biases, hashed, pieces), places = tables, np.arange(words.shape[1])
    sums = np.vstack([common, rare]).reshape(-1, len(places), outputs.shape[1])[words, places].sum(1)
    states = np.tanh(sums + packed_sums(list(pieces), hashed, outputs.shape[1]))
    out[targets >= 0] = ((states * outputs[targets]).sum(1) + biases[targets])[targets >= 0]


@kernel(_window_logits)
def window_logits(
    out: Floats,
    words: Integers,
    targets: Integers,
    common: Floats,
    rare: Floats,
    outputs: Floats,
    biases: Floats,
    hashed: Integers,
    pieces: Arrays,
) -> None:
    """Write each target's logit, unless the target is negative. The width must be a multiple of 16.

    A word names a row of `common`, or after those a row of `rare`. That row has the word's part of the
    layer's sums for each place in turn. `hashed` names an example's two packed rows, if there are any.
    """
    width, vector = outputs.columns, ir.VectorType(FLOAT, SUM_LANES)
    offsets = Integers.on_stack(_MOST_PLACES)

    def part_of(at: Value, place: Value) -> Value:
        """Return how far beyond the start of `common` a part lies."""
        word, first = words[at, place], rare.location - common.location
        beyond = first + (word - common.rows) * rare.row_stride
        return select(word < common.rows, word * common.row_stride, beyond) + 4 * place * width

    def packed(at: Value) -> list[Value]:
        places = [(hashed[at, side] % pieces.rows, hashed[at, side] // pieces.rows) for side in range(2)]
        return [pieces.item(Bytes, piece).address.offset(row * width) for piece, row in places]

    for at in loop(0, out.columns):
        with when((target := targets[ahead := minimum(at + _AHEAD, out.columns - 1)]) >= 0):
            outputs.prefetch_row(target)
            for place in loop(0, words.columns):
                start = common.address.offset(part_of(ahead, place))
                for byte in loop(0, 4 * width, 2 * CACHE_LINE):
                    start.offset(byte).prefetch()
            with when(pieces.rows > 0):
                for start in packed(ahead):
                    for byte in loop(0, width + CACHE_LINE // 2, CACHE_LINE):
                        start.offset(byte).prefetch()
        with when((target := targets[at]) >= 0):
            total, rows = Variable(0, vector), [Variable(common.address), Variable(common.address)]
            for place in loop(0, words.columns):
                offsets[place] = part_of(at, place)
            with when(pieces.rows > 0):
                rows[0].value, rows[1].value = packed(at)
            for column in loop(0, width, SUM_LANES):
                sums = Variable(0, vector)
                with when(pieces.rows > 0):
                    for row in rows:
                        numbers = row.value.offset(column).load(ir.VectorType(BYTE, SUM_LANES))
                        sums.value = multiply_add(numbers.convert("sitofp", FLOAT), PACKED_STEP, sums.value)
                for place in loop(0, words.columns):
                    sums.value += common.address.offset(offsets[place] + 4 * column).load(vector)
                total.value = multiply_add(
                    tanh(sums.value), outputs[target, Span(column, SUM_LANES)], total.value
                )
            out[at] = total.value.sum() + biases[target]
