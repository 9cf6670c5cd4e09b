"""Random numbers are addressed by seed, purpose and position, so no worker needs another's draws.

They come only from raw Philox and `RandomState`, because NumPy keeps those fixed between releases.
"""

import hashlib

import numpy as np

Key = tuple[int | str, ...]

_PHILOX_BLOCK_BYTES = 32


def _digest(key: Key) -> bytes:
    return hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=16).digest()


def bits(key: Key, rows: range, width: int, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """Return the given rows of an endless table of uniform integers, shaped (len(rows), width)."""
    size = np.dtype(dtype).itemsize
    blocks = -(-width * size // _PHILOX_BLOCK_BYTES)
    stream = np.random.Philox(key=int.from_bytes(_digest(key), "little"), counter=rows.start * blocks)
    raw = stream.random_raw((len(rows), blocks * _PHILOX_BLOCK_BYTES // 8))
    return raw.view(dtype)[:, :width]


def uniform(key: Key, rows: range, width: int) -> np.ndarray:
    """Return the given rows of an endless table of floats in (0, 1), shaped (len(rows), width)."""
    return (bits(key, rows, width, np.uint32) + 0.5) / 2**32


def generator(key: Key) -> np.random.RandomState:
    """Return a sequential generator, for draws that every worker makes in full."""
    return np.random.RandomState(np.frombuffer(_digest(key), "<u4"))
