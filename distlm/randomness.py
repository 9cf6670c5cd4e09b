"""Random numbers are addressed by seed, purpose and position, so no worker needs another's draws.

They come only from raw Philox and `RandomState`, because NumPy keeps those fixed between releases.
"""

import hashlib

import numpy as np

Key = tuple[int | str, ...]

_PHILOX_BLOCK_BYTES = 32


def _digest(key: Key) -> bytes:
    return hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=16).digest()


def philox_key(key: Key) -> np.ndarray:
    """Return the two words that select the table of `bits`, for code that runs the generator itself."""
    return np.frombuffer(_digest(key), "<u8")


def bits(key: Key, rows: range, width: int, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """Return the given rows of an endless table of uniform integers, shaped (len(rows), width)."""
    size = np.dtype(dtype).itemsize
    blocks = -(-width * size // _PHILOX_BLOCK_BYTES)
    stream = np.random.Philox(key=philox_key(key), counter=rows.start * blocks)
    raw = stream.random_raw((len(rows) * rows.step, blocks * _PHILOX_BLOCK_BYTES // 8))
    return raw.view(dtype)[:: rows.step, :width]


def uniform(key: Key, rows: range, width: int) -> np.ndarray:
    """Return the given rows of an endless table of floats in (0, 1), shaped (len(rows), width)."""
    return (bits(key, rows, width, np.uint32) + 0.5) / 2**32


def uniform_run(key: Key, places: range) -> np.ndarray:
    """Return the floats at some places of the first row of `uniform`, without drawing those before them."""
    width = _PHILOX_BLOCK_BYTES // 4
    blocks = uniform(key, range(places.start // width, -(-places.stop // width)), width)
    return blocks.ravel()[places.start % width :][: len(places)]


def generator(key: Key) -> np.random.RandomState:
    """Return a sequential generator, for draws that every worker makes in full."""
    return np.random.RandomState(np.frombuffer(_digest(key), "<u4"))
