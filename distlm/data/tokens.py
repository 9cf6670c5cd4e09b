"""Hold tokenised records as arrays."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.errors import UserError


class Tokens(NamedTuple):
    words: pa.Array
    """These are distinct, apart from `<unk>`. Some may not occur in the records."""
    indices: np.ndarray
    """Each token of each record in turn is given as an index into `words`."""
    lengths: np.ndarray
    """Each record has this many tokens, which is 0 for a blank one."""


def as_records(texts: list[str]) -> pa.Array:
    try:
        return pa.array(texts, pa.large_string())
    except UnicodeError as error:
        raise UserError(f"the text is not valid Unicode ({error}); check how it was decoded") from error


def with_end_marks(ids: np.ndarray, lengths: np.ndarray, mark: int, keep_blank: bool = False) -> np.ndarray:
    """Insert `mark` after each record, given the records' concatenated ids. By default a blank gets none."""
    return np.insert(ids, np.cumsum(lengths[(lengths > 0) | keep_blank]), mark)


def record_bytes(records: pa.Array) -> np.ndarray:
    """Count each record's UTF-8 bytes without the white space around it, plus one for its end."""
    return np.asarray(pc.binary_length(pc.utf8_trim_whitespace(records)).to_numpy() + 1)


def string_buffers(words: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of a large-string array, and the offsets of each string and of the end."""
    _, offsets, content = words.buffers()
    edges = np.frombuffer(offsets, np.int64)[words.offset : words.offset + len(words) + 1]
    return np.frombuffer(content, np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def from_buffers(content: np.ndarray | bytes, edges: np.ndarray) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(content))
