"""Read plain text, in which a record is a line, a paragraph or the whole file."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distlm.data.readers import spans
from distlm.data.readers.lines import blocks, is_clean, is_text
from distlm.data.readers.spans import Reading, Rows
from distlm.data.readers.wrapping import wrapped
from distlm.data.tokens import from_buffers

Group = tuple[int, list[str] | None]
"""A group is the number of its first line, and its lines, or None if it was skipped as bad."""


def read(reading: Reading) -> Iterator[Rows]:
    if not reading.config.joins_lines:
        return (Rows(_lines(reading, *each)) for each in blocks(reading, reading.config.wrap))
    found = groups_of_lines(reading, ends_at_blank=reading.config.record == "paragraph")
    return (
        Rows(pa.array([" ".join(lines or ()) for _, lines in batch], pa.large_string())) for batch in found
    )


def _lines(reading: Reading, first: int, block: str) -> pa.Array:
    width, skipped = reading.config.wrap, None if reading.config.keep_blank else ""
    if width or not is_clean(block):
        records = [
            record if is_text(reading, number, record) else skipped
            for number, line in enumerate(block.split("\n"), first)
            for record in (wrapped(line, width) if width else [line])
        ]
        return pa.array(records, pa.large_string())
    content = f"\n{block}\n".encode()
    breaks = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
    return from_buffers(content.replace(b"\n", b""), breaks - np.arange(len(breaks)))


def groups_of_lines(reading: Reading, ends_at_blank: bool = True) -> Iterator[list[Group]]:
    """Yield batches of paragraphs, or else the whole file as one group. Blank lines are left out."""
    lines: list[str] | None = []
    start = size = 0
    for first, block in blocks(reading):
        batch: list[Group] = []
        for number, line in enumerate(block.split("\n"), first):
            if not line or line.isspace():
                if ends_at_blank and size:
                    batch.append((start, lines))
                    lines, size = [], 0
            elif lines is not None:
                start, size = start if size else number, size + len(line) + 1
                lines.append(line)
                if not is_text(reading, number, line):
                    lines = None
                elif size > spans.MAX_RECORD_CHARACTERS:
                    reading.reject_as_long(start)
                    lines = None
        if batch:
            yield batch
    if size or not ends_at_blank:
        yield [(start, lines)]
