"""Plain text: a record a line."""

from collections.abc import Iterator

import pyarrow as pa

from distlm.corpus.readers.lines import blocks, checked_lines
from distlm.corpus.readers.spans import Reading


def read(reading: Reading) -> Iterator[pa.Array]:
    for first, block in blocks(reading):
        yield pa.array(checked_lines(reading, first, block), pa.large_string())
