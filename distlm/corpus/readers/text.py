"""Plain text: a record a line."""

from collections.abc import Iterator

import numpy as np

from distlm.corpus.readers.lines import blocks, checked_lines, is_clean
from distlm.corpus.readers.spans import Reading, Rows
from distlm.corpus.tokens import from_spelling


def read(reading: Reading) -> Iterator[Rows]:
    for first, block in blocks(reading):
        if not is_clean(block):
            block = "\n".join(checked_lines(reading, first, block))
        content = f"\n{block}\n".encode()
        breaks = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
        yield Rows(from_spelling(content.replace(b"\n", b""), breaks - np.arange(len(breaks))))
