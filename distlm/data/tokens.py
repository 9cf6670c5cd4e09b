"""Hold many records, or their tokens, as arrays, and work on all of them at once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.errors import UserError

MARKS = ("<unk>", "<s>", "</s>")
"""These tokens are read as the unknown word, so that nothing in the text can start or end a record."""
DOCUMENT_MARK = r"<\|(?:end|start|begin)_?of_?text\|>"
"""GPT-2 and its successors put such a mark between documents."""
_MARKS_AROUND = rf"^\s*(<s>|{DOCUMENT_MARK})\s*|\s*(</s>|{DOCUMENT_MARK})\s*$"


class Tokens(NamedTuple):
    words: pa.Array
    """These are distinct, apart from `<unk>`. Some may not occur in the records."""
    indices: np.ndarray
    """Each token of each record in turn is given as an index into `words`."""
    lengths: np.ndarray
    """Each record has this many tokens, which is 0 for a blank one."""


def as_records(texts: Sequence[str | None]) -> pa.Array:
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


def batch_ranges(sizes: np.ndarray, batch_size: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the stop of runs of items, whose `sizes` add up to about `batch_size`."""
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // batch_size)) + 1
    return itertools.pairwise([0, *cuts.tolist(), len(sizes)])


def string_buffers(words: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of a large-string array, and the offsets of each string and of the end."""
    _, offsets, content = words.buffers()
    edges = np.frombuffer(offsets, np.int64)[words.offset : words.offset + len(words) + 1]
    return np.frombuffer(content, np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def from_buffers(content: np.ndarray | bytes, edges: np.ndarray) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(content))


def _is_marked(records: pa.Array) -> pa.Array:
    """Say which records end with an end mark, or have a start mark alone, as some toolkits write them."""
    trimmed = pc.ascii_trim_whitespace(records)
    if (is_started := pc.starts_with(trimmed, "<s>")).true_count:
        is_started = pc.and_not(is_started, pc.match_substring(trimmed, "</s>"))
    is_document = pc.or_(pc.starts_with(trimmed, "<|"), pc.ends_with(trimmed, "text|>"))
    return pc.or_(pc.or_(is_started, is_document), pc.ends_with(trimmed, "</s>"))


def drop_marks(records: pa.Array) -> tuple[pa.Array, int]:
    """Drop the `<s>` and `</s>` that other toolkits put around a record. Count the records with any."""
    marked = _is_marked(records)
    if count := marked.true_count:
        records = pc.if_else(marked, pc.replace_substring_regex(records, _MARKS_AROUND, ""), records)
    return records, count


def without_marks(records: pa.Array) -> pa.Array:
    return drop_marks(records)[0]
