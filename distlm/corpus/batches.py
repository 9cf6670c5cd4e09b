"""The training order: a batch is a function of the seed and the step.

An epoch deals the blocks into windows, and shuffles the examples within each window. Every window gets
one block from each stretch of the corpus, so a sorted corpus is mixed evenly. One window is in memory.
"""

from functools import lru_cache

import numpy as np

from distlm import randomness
from distlm.corpus.examples import Examples, concatenate
from distlm.corpus.shards import Split

WINDOW_BLOCKS = 256


def steps_per_epoch(tokens: int, batch_size: int) -> int:
    """An epoch's last batch is short rather than padded."""
    return -(-tokens // batch_size)


class Batches:
    def __init__(self, split: Split, batch_size: int, seed: int, window_blocks: int = WINDOW_BLOCKS) -> None:
        self._split, self._batch_size, self._seed = split, batch_size, seed
        self._windows = -(-len(split.block_sizes) // window_blocks)
        self._deal = lru_cache(maxsize=1)(self._deal_blocks)
        self._window = lru_cache(maxsize=1)(self._read_window)

    def __getitem__(self, step: int) -> Examples:
        """The global batch of a step, counted from 1."""
        epoch, index = divmod(step - 1, steps_per_epoch(self._split.tokens, self._batch_size))
        _, edges = self._deal(epoch)
        start = index * self._batch_size
        stop = min(start + self._batch_size, self._split.tokens)
        parts = []
        while start < stop:
            window = int(np.searchsorted(edges, start, side="right")) - 1
            tokens, positions = self._window(epoch, window)
            parts.append(
                self._split.examples(tokens, positions[start - edges[window] : stop - edges[window]])
            )
            start += parts[-1].size
        return parts[0] if len(parts) == 1 else concatenate(parts)

    def _deal_blocks(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Each window's blocks as a column, with -1 for none, and where in the epoch each window starts."""
        sizes = self._split.block_sizes
        blocks = np.arange(-(-len(sizes) // self._windows) * self._windows).reshape(-1, self._windows)
        blocks[blocks >= len(sizes)] = -1
        generator = randomness.generator((self._seed, "blocks", epoch))
        for stretch in blocks:
            generator.shuffle(stretch)
        window_sizes = np.where(blocks >= 0, sizes[blocks], 0).sum(axis=0)
        return blocks, np.concatenate([[0], np.cumsum(window_sizes)])

    def _read_window(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray]:
        blocks = self._deal(epoch)[0][:, window]
        tokens, positions = self._split.read(blocks[blocks >= 0])
        randomness.generator((self._seed, "examples", epoch, window)).shuffle(positions)
        return tokens, positions
