"""Put the training examples in order, so that a batch depends only on the seed and the step.

Each epoch assigns the blocks to windows and shuffles the spans of examples within each window. A window gets
one block from each region of the corpus, which mixes a sorted one evenly.

Streams divide those regions among themselves, and each fills its own part of every batch from smaller
windows. A worker therefore reads only the streams that hold its examples, and a thread reads ahead.

A share of each window can be read without its end marks. A network that has only seen short lines would
otherwise be lost in a paragraph.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import lru_cache, partial
from itertools import pairwise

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
        streams: int = 1,
    ) -> None:
        self._split, self._batch_size, self._seed = split, batch_size, seed
        self._span, self._joined = span, joined
        self._stream_edges = [batch_size * stream // streams for stream in range(streams + 1)]
        self._streams, self._windows = streams, streams * -(-len(split.block_sizes) // window_blocks)
        self._assignment = lru_cache(maxsize=2)(self._assign_blocks)
        self._epoch_steps = steps_per_epoch(split.tokens, batch_size)
        self._steps_loaded = max(split.tokens * streams // (self._windows * batch_size), 1)
        self._reads: dict[int, Future[Window]] = {}
        self._needed: list[int] = []
        self._loaded, self._lock = (range(0), range(0)), threading.Lock()

    def __getitem__(self, step: int) -> Examples:
        """Return the global batch of a step. Steps are counted from 1."""
        return self.take(step, range(self._batch_size))

    def take(self, step: int, examples: range) -> Examples:
        """Return some of the examples of a step's batch, without reading or making the others."""
        with self._lock:  # Several threads may be planning steps.
            if step not in self._loaded[0] or examples != self._loaded[1]:
                self._start_reading(step, examples)
            reads, parts = self._reads, []
        for window, places in self._places(range(step, step + 1), examples):
            tokens, positions = reads[window].result()
            parts.append(self._split.examples(tokens, positions[places]))
        return concatenate(parts) if parts else self._split.no_examples()

    def load(self, step: int, examples: range, seconds: float) -> int:
        """Wait up to `seconds` for some examples' text. Return how many steps from this one on it lasts."""
        reads = self._start_reading(step, examples)
        if wait(reads, seconds).not_done:
            return 0
        for read in reads:
            read.result()
        return len(self._loaded[0])

    def _places(self, steps: range, examples: range) -> Iterator[tuple[int, slice]]:
        """Yield the windows that hold some examples of an epoch's steps, and the places within each.

        Windows are numbered over all epochs.
        """
        (epoch, index), whole = divmod(steps.start - 1, self._epoch_steps), self._epoch_steps - 1
        (_, edges), last_batch = self._assignment(epoch), self._split.tokens - whole * self._batch_size
        for low, high in pairwise(self._stream_edges):
            if own := range(max(low, examples.start) - low, min(high, examples.stop) - low):
                first, end = (whole * edge + min(edge, last_batch) for edge in (low, high))
                start = first + index * (high - low) + own.start
                stop = min(start + (len(steps) - 1) * (high - low) + len(own), end)
                while start < stop:
                    window = int(np.searchsorted(edges, start, side="right")) - 1
                    yield epoch * self._windows + window, slice(start - edges[window], stop - edges[window])
                    start = int(edges[window + 1])

    def _loaded_with(self, step: int) -> range:
        """Return the steps from this one on that are loaded together. They are the same for any examples."""
        index = (step - 1) % self._epoch_steps
        left = min(self._steps_loaded - index % self._steps_loaded, self._epoch_steps - index)
        return range(step, step + left)

    def _start_reading(self, step: int, examples: range) -> list[Future[Window]]:
        """Have the windows for some steps read, and then those for the next ones."""
        steps, reads, before = self._loaded_with(step), {}, None
        needed, ahead = (
            [window for window, _ in self._places(some, examples)]
            for some in (steps, self._loaded_with(steps.stop))
        )
        for window in dict.fromkeys(needed + ahead):
            read = self._reads.get(window)
            is_newly_needed = window in needed and window not in self._needed
            # The fault that stopped an early read may have passed since.
            if not read or (is_newly_needed and read.done() and read.exception()):
                read = in_background(partial(self._read_window, *divmod(window, self._windows), before))
            reads[window] = before = read
        self._reads, self._needed, self._loaded = reads, needed, (steps, examples)
        return [reads[window] for window in needed]

    def _assign_blocks(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each window's blocks as a column padded with -1, and each window's first example."""
        sizes, across = self._split.block_sizes, self._windows // self._streams
        blocks = np.arange(-(-len(sizes) // self._windows) * self._windows).reshape(-1, across)
        blocks[blocks >= len(sizes)] = -1
        generator = randomness.generator((self._seed, "blocks", epoch))
        for region in blocks:
            generator.shuffle(region)
        blocks = blocks.reshape(-1, self._windows)  # The regions are dealt to the streams in turn.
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
