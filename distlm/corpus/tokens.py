"""Tokenised records, as arrays."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distlm.errors import UserError


class Tokens(NamedTuple):
    words: pa.Array
    """No word is there twice, `<unk>` apart. Some may not occur."""
    indices: np.ndarray
    """(tokens,), into `words`."""
    lengths: np.ndarray
    """(records,), with 0 for a blank record."""


def as_records(texts: list[str]) -> pa.Array:
    try:
        return pa.array([text.removeprefix("\ufeff") for text in texts], pa.large_string())
    except UnicodeError as error:
        raise UserError(f"the text is not valid Unicode ({error}); check how it was decoded") from error


def with_end_marks(ids: np.ndarray, lengths: np.ndarray, mark: int) -> np.ndarray:
    """Records that lie one after another, with a mark after each that is not blank."""
    return np.insert(ids, np.cumsum(lengths[lengths > 0]), mark)


def spelling(words: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of large strings, and the offsets of each word and of the end in them."""
    _, offsets, content = words.buffers()
    edges = np.frombuffer(offsets, np.int64)[words.offset : words.offset + len(words) + 1]
    return np.frombuffer(content, np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def from_spelling(content: np.ndarray | bytes, edges: np.ndarray) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(content))
