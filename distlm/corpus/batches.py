"""Put the training examples in order, so that a batch depends only on the seed and the step.

Each epoch assigns the blocks to windows and shuffles the examples within each window, so that only one window
is in memory. A window gets one block from each region of the corpus, which mixes a sorted one evenly.
"""

from functools import lru_cache

import numpy as np

from distlm import randomness
from distlm.corpus.examples import Examples, concatenate
from distlm.corpus.shards import Split

WINDOW_BLOCKS = 256


def steps_per_epoch(tokens: int, batch_size: int) -> int:
    """Return the number of batches in an epoch, whose last batch is short rather than padded."""
    return -(-tokens // batch_size)


class Batches:
    def __init__(self, split: Split, batch_size: int, seed: int, window_blocks: int = WINDOW_BLOCKS) -> None:
        self._split, self._batch_size, self._seed = split, batch_size, seed
        self._windows = -(-len(split.block_sizes) // window_blocks)
        self._assignment = lru_cache(maxsize=1)(self._assign_blocks)
        self._window = lru_cache(maxsize=1)(self._read_window)

    def __getitem__(self, step: int) -> Examples:
        """Return the global batch of a step. Steps are counted from 1."""
        epoch, index = divmod(step - 1, steps_per_epoch(self._split.tokens, self._batch_size))
        _, edges = self._assignment(epoch)
        start = index * self._batch_size
        stop = min(start + self._batch_size, self._split.tokens)
        parts = []
        while start < stop:
            window = int(np.searchsorted(edges, start, side="right")) - 1
            tokens, positions = self._window(epoch, window)
            chosen = positions[start - edges[window] : stop - edges[window]]
            parts.append(self._split.examples(tokens, chosen))
            start += parts[-1].size
        return parts[0] if len(parts) == 1 else concatenate(parts)

    def _assign_blocks(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each window's blocks as a column padded with -1, and each window's first example."""
        sizes = self._split.block_sizes
        blocks = np.arange(-(-len(sizes) // self._windows) * self._windows).reshape(-1, self._windows)
        blocks[blocks >= len(sizes)] = -1
        generator = randomness.generator((self._seed, "blocks", epoch))
        for region in blocks:
            generator.shuffle(region)
        window_sizes = np.where(blocks >= 0, sizes[blocks], 0).sum(axis=0)
        return blocks, np.concatenate([[0], np.cumsum(window_sizes)])

    def _read_window(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray]:
        blocks = self._assignment(epoch)[0][:, window]
        tokens, positions = self._split.read(blocks[blocks >= 0])
        randomness.generator((self._seed, "examples", epoch, window)).shuffle(positions)
        return tokens, positions
