"""Hash many words or records at once. A manifest's `text_fingerprint` depends on these hashes."""

import numpy as np
import pyarrow as pa

from distlm.data.tokens import string_buffers


def text_hashes(texts: pa.Array) -> np.ndarray:
    """Hash each text by its length, and by the exclusive or of all its runs of eight bytes."""
    content, edges = string_buffers(texts)
    runs = np.zeros(len(content) // 8 + 1, "<u8")
    runs.view(np.uint8)[: len(content)] = content
    places, bits = edges >> 3, (edges & 7).view(np.uint64) << 3
    partial = runs[places] >> bits << bits
    before = np.bitwise_xor.accumulate(runs, out=runs)[places] ^ partial
    folded = before[1:] ^ before[:-1]
    aligned = folded >> bits[:-1] | folded << (-bits[:-1] & 63)
    return mix(mix(aligned) + np.diff(edges + np.arange(len(edges))).view(np.uint64))


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble the values in place, with the finaliser of SplitMix64."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
