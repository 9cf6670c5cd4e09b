"""This kernel finds short words in a hash table, straight from the bytes of a text."""

import numpy as np

from distlm.kernels.language import (
    INT,
    Bytes,
    Integers,
    Value,
    Words,
    as_type,
    loop,
    maximum,
    minimum,
    select,
)
from distlm.kernels.library import kernel

KEY_BYTES, SLOT_BITS = 16, 18

_FACTORS = 0x1E3779B97F4A7C15, 0x42B2AE3D27D4EB4F


def key_of(word: bytes) -> bytes:
    """Return a word's bytes, padded, and then its length. The word must be shorter than a key."""
    return word.ljust(KEY_BYTES - 1, b"\0") + bytes([len(word)])


def slots_of(keys: np.ndarray) -> np.ndarray:
    """Hash keys that are given as pairs of int64."""
    return (keys @ np.array(_FACTORS)).view(np.uint64) >> 64 - SLOT_BITS


def _look_up_words(
    ids: np.ndarray, text: np.ndarray, edges: np.ndarray, slots: np.ndarray, keys: np.ndarray
) -> None:
    for at in range(len(ids)):
        word, ids[at] = text[edges[at] : edges[at + 1]].tobytes().removeprefix(b" "), -1
        if len(word) < KEY_BYTES:
            key = np.frombuffer(key_of(word), np.int64)[None]
            ids[at] = found if (keys[found := slots[slots_of(key)[0]]] == key).all() else -1


@kernel(_look_up_words)
def look_up_words(ids: Integers, text: Bytes, edges: Integers, slots: Words, keys: Integers) -> None:
    """Give each chunk of the text, less a leading space, the row of `keys` that spells it, or else -1.

    A slot names the only row that is tried. The text must go on for `KEY_BYTES` after the last chunk.
    """

    def first_bytes(start: Value, count: Value) -> Value:
        bits = minimum(maximum(count, 0), 8) * 4  # A shift by all 64 bits is not defined, so there are two.
        return text.address.offset(start).load(INT) & ~(as_type(-1, INT) << bits << bits)

    for at in loop(0, ids.columns):
        start = edges[at] + text[edges[at]].equals(ord(" ")).convert("zext", INT)
        length = edges[at + 1] - start
        low, high = first_bytes(start, length), first_bytes(start + 8, length - 8) | length << 56
        row = slots[(low * _FACTORS[0] + high * _FACTORS[1]) >> 64 - SLOT_BITS]
        ids[at] = select(keys[row, 0].equals(low) & keys[row, 1].equals(high) & (length < KEY_BYTES), row, -1)
