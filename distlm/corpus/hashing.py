"""Hash many words or records at once. A manifest's `text_fingerprint` depends on these hashes."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def text_hashes(texts: pa.Array) -> np.ndarray:
    content = texts.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    checksums = np.fromiter(map(zlib.crc32, content), np.int64, len(texts))
    return mix(((pc.binary_length(texts).to_numpy() + 1) << 32 | checksums).view(np.uint64))


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble the values in place, with the finaliser of SplitMix64."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
