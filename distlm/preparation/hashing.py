"""Hash many words or records at once. Stored splits depend on these hashes, so they must not change."""

import itertools
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.corpus.tokens import Tokens, string_buffers

_STEP = np.uint64(0x9E3779B97F4A7C15)
_AT_ONCE = 2**15  # This many elements fit in the cache.


def word_hashes(words: pa.Array) -> np.ndarray:
    content, edges = string_buffers(words)
    return _hash_runs(_mix(np.arange(1, 257, dtype=np.uint64)), content, np.diff(edges))


def measure_text(records: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return each record's size in bytes and its hash. Its end is one byte, and space around it is none."""
    texts = pc.utf8_trim_whitespace(records).cast(pa.large_binary())
    sizes = pc.binary_length(texts).to_numpy() + 1
    checksums = np.fromiter(map(zlib.crc32, texts.to_numpy(zero_copy_only=False)), np.int64, len(texts))
    return sizes, _mix((sizes << 32 | checksums).view(np.uint64))


def record_hashes(tokens: Tokens, hashes_of_words: np.ndarray) -> np.ndarray:
    """Hash each record, so that records with the same tokens get the same hash."""
    return _hash_runs(hashes_of_words, tokens.indices, tokens.lengths)


def _hash_runs(table: np.ndarray, indices: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hash each run as the sum of its elements, each mixed with its position in the run."""
    edges = np.concatenate([[0], np.cumsum(lengths)])
    totals = np.zeros(len(edges), np.uint64)
    """Each total is the sum of all the elements before an edge."""
    carried = np.zeros(1, np.uint64)
    for start, stop in itertools.pairwise([*range(0, len(indices), _AT_ONCE), len(indices)]):
        first, last = edges.searchsorted([start, stop], "right")
        within = edges[first:last]
        run_starts = np.repeat(edges[first - 1 : last], np.diff(within, prepend=start, append=stop))
        places = (np.arange(start, stop) - run_starts).view(np.uint64)
        sums = np.cumsum(_mix(table.take(indices[start:stop]) + places * _STEP)) + carried
        totals[first:last], carried = sums[within - start - 1], sums[-1:]
    return _mix(np.diff(totals))


def _mix(values: np.ndarray) -> np.ndarray:
    """Scramble the values in place, with the finaliser of SplitMix64."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
