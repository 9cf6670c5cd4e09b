"""Read plain text, one record a line."""

from collections.abc import Iterator

import numpy as np

from distlm.corpus.readers.lines import blocks, is_clean, is_text
from distlm.corpus.readers.spans import Reading, Rows
from distlm.corpus.tokens import from_buffers


def read(reading: Reading) -> Iterator[Rows]:
    for first, block in blocks(reading):
        if not is_clean(block):
            lines = enumerate(block.split("\n"), first)
            block = "\n".join(line if is_text(reading, number, line) else "" for number, line in lines)
        content = f"\n{block}\n".encode()
        breaks = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
        yield Rows(from_buffers(content.replace(b"\n", b""), breaks - np.arange(len(breaks))))
