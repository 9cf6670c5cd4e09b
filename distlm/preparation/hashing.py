"""Hashes of many words or records at once. Stored splits depend on them, so they must not change."""

import itertools

import numpy as np
import pyarrow as pa

from distlm.corpus.tokens import Tokens, spelling

_STEP = np.uint64(0x9E3779B97F4A7C15)
_AT_ONCE = 2**15  # elements, which then stay in the cache


def word_hashes(words: pa.Array) -> np.ndarray:
    content, edges = spelling(words)
    return _of_runs(_mixed(np.arange(1, 257, dtype=np.uint64)), content, np.diff(edges))


def record_hashes(tokens: Tokens, hashes_of_words: np.ndarray) -> np.ndarray:
    """Equal for records with the same tokens."""
    return _of_runs(hashes_of_words, tokens.indices, tokens.lengths)


def _of_runs(table: np.ndarray, indices: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A run's hash is a sum over its elements, each mixed with its place in the run."""
    edges = np.concatenate([[0], np.cumsum(lengths)])
    totals = np.zeros(len(edges), np.uint64)
    """Of all the elements before each edge."""
    carried = np.zeros(1, np.uint64)
    for start, stop in itertools.pairwise([*range(0, len(indices), _AT_ONCE), len(indices)]):
        first, last = edges.searchsorted([start, stop], "right")
        within = edges[first:last]
        run_starts = np.repeat(edges[first - 1 : last], np.diff(within, prepend=start, append=stop))
        places = (np.arange(start, stop) - run_starts).view(np.uint64)
        sums = np.cumsum(_mixed(table.take(indices[start:stop]) + places * _STEP)) + carried
        totals[first:last], carried = sums[within - start - 1], sums[-1:]
    return _mixed(np.diff(totals))


def _mixed(values: np.ndarray) -> np.ndarray:
    """In place. The constants are SplitMix64's."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
