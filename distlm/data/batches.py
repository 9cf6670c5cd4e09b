"""Put the training examples in order, so that a batch depends only on the seed and the step.

Each epoch assigns the blocks to windows and shuffles the spans of examples within each window. A window gets
one block from each region of the corpus, which mixes a sorted one evenly. Two windows are in memory: the one
in use, and the next, which a thread reads meanwhile.

A share of each window can be read without its end marks. A network that has only seen short lines would
otherwise be lost in a paragraph.
"""

from concurrent.futures import Future, wait
from functools import lru_cache, partial

import numpy as np

from distlm import randomness
from distlm.data.examples import Examples, concatenate
from distlm.data.shards import Split
from distlm.data.vocabulary import END
from distlm.store.threads import in_background

WINDOW_BLOCKS = 256
_JOINED_TOKENS = 256  # Records are joined in stretches of this length, which no context exceeds.

Window = tuple[np.ndarray, np.ndarray]
"""A window is some tokens, and the positions of the targets among them in the order of training."""


def steps_per_epoch(tokens: int, batch_size: int) -> int:
    """Return the number of batches in an epoch, whose last batch is short rather than padded."""
    return -(-tokens // batch_size)


class Batches:
    def __init__(
        self,
        split: Split,
        batch_size: int,
        seed: int,
        window_blocks: int = WINDOW_BLOCKS,
        span: int = 1,
        joined: float = 0.0,
    ) -> None:
        self._joined = joined
        self._split, self._batch_size, self._seed, self._span = split, batch_size, seed, span
        self._windows = -(-len(split.block_sizes) // window_blocks)
        self._assignment = lru_cache(maxsize=2)(self._assign_blocks)
        self._epoch_steps = steps_per_epoch(split.tokens, batch_size)
        self._reads: dict[int, Future[Window]] = {}
        self._needed = range(0)

    def __getitem__(self, step: int) -> Examples:
        """Return the global batch of a step. Steps are counted from 1."""
        return self.take(step, range(self._batch_size))

    def take(self, step: int, examples: range) -> Examples:
        """Return some of the examples of a step's batch, without making the others."""
        epoch, index = divmod(step - 1, self._epoch_steps)
        _, edges = self._assignment(epoch)
        start = index * self._batch_size + examples.start
        stop = min(start + len(examples), self._split.tokens)
        parts = []
        while start < stop:
            window = int(np.searchsorted(edges, start, side="right")) - 1
            number = epoch * self._windows + window
            if number not in self._needed:
                self._start_reading(range(number, number + 1))
            tokens, positions = self._reads[number].result()
            chosen = positions[start - edges[window] : stop - edges[window]]
            parts.append(self._split.examples(tokens, chosen))
            start += parts[-1].size
        return concatenate(parts) if parts else self._split.no_examples()

    def load(self, step: int, seconds: float) -> int:
        """Wait up to `seconds` for a step's text. Return how many steps from it on need no more reading."""
        epoch, index = divmod(step - 1, self._epoch_steps)
        _, edges = self._assignment(epoch)
        ends = index * self._batch_size, min((index + 1) * self._batch_size, self._split.tokens) - 1
        first, last = map(int, np.searchsorted(edges, ends, side="right") - 1)
        reads = self._start_reading(range(epoch * self._windows + first, epoch * self._windows + last + 1))
        if wait(reads, seconds).not_done:
            return 0
        for read in reads:
            read.result()
        is_last = last == self._windows - 1
        return (self._epoch_steps if is_last else int(edges[last + 1]) // self._batch_size) - index

    def _start_reading(self, numbers: range) -> list[Future[Window]]:
        """Have some windows read, and the one after them. Windows are numbered over all epochs."""
        reads, before = {}, None
        for number in range(numbers.start, numbers.stop + 1):
            read = self._reads.get(number)
            is_newly_needed = number in numbers and number not in self._needed
            # The fault that stopped an early read may have passed since.
            if not read or (is_newly_needed and read.done() and read.exception()):
                read = in_background(partial(self._read_window, *divmod(number, self._windows), before))
            reads[number] = before = read
        self._reads, self._needed = reads, numbers
        return [reads[number] for number in numbers]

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

    def _read_window(self, epoch: int, window: int, before: Future[Window] | None) -> Window:
        if before:
            before.result()
        blocks = self._assignment(epoch)[0][:, window]
        tokens, positions = self._split.read(blocks[blocks >= 0])
        starts = np.arange(0, len(positions), self._span, dtype=np.int32)
        within = np.arange(self._span, dtype=np.int32)
        generator = randomness.generator((self._seed, "examples", epoch, window))
        generator.shuffle(starts)
        is_example = starts[:, None] + within < len(positions)
        if self._joined:
            is_joined = generator.random_sample(len(tokens) // _JOINED_TOKENS + 1) < self._joined
            is_joined[0] = False  # The first target needs all its context.
            is_kept = ~is_joined.repeat(_JOINED_TOKENS)[: len(tokens)] | (tokens != END)
            is_target = is_kept[positions]
            # A span keeps its length, and so makes up for its end marks with the next span's first words.
            starts = (is_target.cumsum(dtype=np.int32) - is_target)[starts]
            tokens, positions = tokens[is_kept], is_kept.cumsum(dtype=np.int32)[positions[is_target]] - 1
        return tokens, positions.take((starts[:, None] + within)[is_example], mode="wrap")
