"""Read Kaldi's `text` format, in which each line is an utterance's id, white space, and its text."""

from collections.abc import Iterator

import pyarrow as pa

from distlm.data.readers.lines import blocks, is_text
from distlm.data.readers.spans import Reading, Rows


def read(reading: Reading) -> Iterator[Rows]:
    reading.columns.update(("id", "text"))
    for first, block in blocks(reading):
        rows = [
            dict(zip(("id", "text"), id_and_text(line), strict=True)) if is_text(reading, at, line) else None
            for at, line in enumerate(block.split("\n"), first)
            if line.strip()
        ]
        yield Rows(pa.array([row and row["text"] for row in rows], pa.large_string()), rows)


def id_and_text(line: str) -> tuple[str, str]:
    """Split a line after its first word. An utterance in which nothing was said has an id alone."""
    name, text, *_ = *line.split(None, 1), "", ""
    return name, text
