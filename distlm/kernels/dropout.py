"""The dropout mask comes from the Philox generator (Salmon et al., 2011), with the same bits as NumPy's."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir

from distlm.kernels.language import (
    INT,
    INT32,
    Floats,
    Integers,
    Value,
    as_type,
    code,
    loop,
    select,
    spans,
    vector_of,
)
from distlm.kernels.library import kernel

LEVELS = 2**16
"""A draw has this many possible values."""

DRAWS = 16
"""One block of Philox has this many draws."""
_MULTIPLIERS = 0xD2E7470EE14C6C93, 0xCA5A826395121157
_KEY_STEPS = 0x9E3779B97F4A7C15 - 2**64, 0xBB67AE8584CAA73B - 2**64

Word = TypeVar("Word", bound=Any)


def threshold_of(rate: float) -> int:
    """Return the least draw that keeps an activation."""
    return round(rate * LEVELS)


def _dropout_mask(out: np.ndarray, stream: np.ndarray, row: int, threshold: int, scale: float) -> None:
    blocks = -(-out.shape[1] // DRAWS)
    generator = np.random.Philox(key=stream[:2].view(np.uint64), counter=int(stream[2] + row) * blocks)
    draws = generator.random_raw((len(out), blocks * 4)).view(np.uint16)
    out[...] = (draws[:, : out.shape[1]] >= threshold) * np.float32(scale)


@kernel(_dropout_mask)
def dropout_mask(out: Floats, stream: Integers, row: Integers, threshold: Integers, scale: Floats) -> None:
    """Write `scale` where a draw reaches the threshold, and 0 elsewhere.

    `stream` holds the two words of a key, which selects an endless table of draws, and a row of that table.
    The first row of `out` lies `row` rows after that one.
    """
    key, least, kept = (stream[0], stream[1]), threshold[0].convert("trunc", INT32), scale[0]
    first, blocks = stream[2] + row[0], (out.columns + (DRAWS - 1)) // DRAWS
    for at in loop(0, out.rows):
        for span in spans(out.columns, DRAWS):
            counter = (first + at) * blocks + span.start // DRAWS + 1
            words = vector_of(philox([counter, *[as_type(0, INT)] * 3], key, _wide_product))
            draws = Value(code.build.bitcast(words.llvm, ir.VectorType(ir.IntType(16), DRAWS)))
            out[at, span] = select(draws.convert("zext", INT32) >= least, as_type(kept, span.type), 0)


def philox(
    words: list[Word], key: Sequence[Word], multiply: Callable[[Word, int], tuple[Word, Word]]
) -> list[Word]:
    """Turn a counter's four words into a block. `multiply` gives a product's high word and its low one."""
    for _ in range(10):
        first, second = multiply(words[0], _MULTIPLIERS[0]), multiply(words[2], _MULTIPLIERS[1])
        words = [second[0] ^ words[1] ^ key[0], second[1], first[0] ^ words[3] ^ key[1], first[1]]
        key = [key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1]]
    return words


def _wide_product(word: Value, by: int) -> tuple[Value, Value]:
    wide = word.convert("zext", ir.IntType(128)) * by
    return (wide >> 64).convert("trunc", INT), wide.convert("trunc", INT)
