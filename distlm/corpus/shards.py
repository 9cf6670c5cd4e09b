"""Store a split as one stream of ids in Parquet shards.

A shard's row groups are called blocks. All but the last hold exactly `block_tokens` ids, so the manifest
alone says where any token is.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distlm.corpus.examples import NO_TEXT, Examples, Reach, examples_at
from distlm.corpus.tables import TableFile, as_parquet
from distlm.corpus.trees import LONGEST_RECORD, heads_in, tree_examples
from distlm.corpus.vocabulary import END, UNKNOWN
from distlm.errors import DamagedError
from distlm.store.background import in_background
from distlm.store.folder import Folder

BLOCK_TOKENS, SHARD_BLOCKS = 2**14, 2**9

_SAMPLED_BLOCKS = 128
_BLOCKS_IN_ORDER = 64
_MOST_OPEN = 256
_READERS = 16  # Threads help because requests to an object store mostly wait.
_CURE = "restore it from a copy, or delete the data and prepare it again"


class Shard(NamedTuple):
    file: Folder
    tokens: int
    block_tokens: int


class Split:
    """A split is read a few blocks at a time, as examples with the given reach."""

    def __init__(self, shards: Sequence[Shard], vocab_size: int, reach: Reach) -> None:
        self._shards, self._vocab_size, self._reach = shards, vocab_size, reach
        self._files = [
            TableFile(each.file, _CURE, at < _MOST_OPEN, is_listed=True) for at, each in enumerate(shards)
        ]
        lengths = np.array([shard.tokens for shard in shards], np.int64)
        sizes = np.array([shard.block_tokens for shard in shards], np.int64)
        blocks = -(-lengths // sizes)
        self._first_blocks = np.concatenate([[0], np.cumsum(blocks)])
        self.block_sizes = np.repeat(sizes, blocks)
        self.block_sizes[self._first_blocks[1:] - 1] = (lengths - 1) % sizes + 1
        self.tokens = int(lengths.sum())

    def read(self, blocks: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the blocks' ids, each block after its preceding context, and the targets' positions."""
        history, wanted = self._reach.history, list(map(int, blocks))
        found = self._read_blocks(sorted({*wanted, *(block - 1 for block in wanted if block)}))
        parts, positions, end = [], [], 0
        for block in wanted:
            before = found[block - 1][-history:] if block else np.empty(0, np.int32)
            parts += [np.full(history - len(before), NO_TEXT, np.int32), before, found[block]]
            start, end = end + history, end + history + len(parts[-1])
            positions.append(np.arange(start, end, dtype=np.int32))
        return np.concatenate(parts), np.concatenate(positions)

    def examples(self, tokens: np.ndarray, positions: np.ndarray) -> Examples:
        return examples_at(tokens, positions, self._vocab_size, self._reach)

    def no_examples(self) -> Examples:
        return Examples(np.empty((0, self._reach.order - 1), np.int64), np.empty(0, np.int64))

    def __iter__(self) -> Iterator[Examples]:
        """Yield every example once, in order, a block at a time."""
        for first in range(0, len(self.block_sizes), _BLOCKS_IN_ORDER):
            sizes = self.block_sizes[first : first + _BLOCKS_IN_ORDER]
            tokens, positions = self.read(range(first, first + len(sizes)))
            for part in np.split(positions, np.cumsum(sizes)[:-1]):
                yield self.examples(tokens, part)

    def sample(self, size: int) -> Examples:
        """Return `size` evenly spread examples, or all of them if there are no more than that."""
        count = len(self.block_sizes)
        wanted = min(count, max(_SAMPLED_BLOCKS, 2 * size * count // self.tokens + 1))
        tokens, positions = self.read(np.arange(wanted) * count // wanted)
        size = min(size, len(positions))
        return self.examples(tokens, positions[np.arange(size) * len(positions) // size])

    def _read_blocks(self, blocks: list[int]) -> dict[int, np.ndarray]:
        """Read the blocks, which must be in ascending order, with one task for each shard."""
        by_shard = itertools.groupby(blocks, lambda at: self._first_blocks.searchsorted(at, "right") - 1)
        reads: list[Future[list[np.ndarray]]] = []
        for shard, group in by_shard:
            if len(reads) >= _READERS:
                reads[-_READERS].result()
            reads.append(in_background(partial(self._read_from, int(shard), list(group))))
        return dict(zip(blocks, (ids for read in reads for ids in read.result()), strict=True))

    def _read_from(self, shard: int, blocks: list[int]) -> list[np.ndarray]:
        file, sizes = self._shards[shard].file, self.block_sizes[blocks]
        table = self._files[shard].read(groups=lambda _: np.array(blocks) - self._first_blocks[shard])
        if len(table) != sizes.sum():
            raise DamagedError(f"{file} is not as long as the manifest says; {_CURE}")
        return np.split(table["token"].to_numpy(), np.cumsum(sizes)[:-1])


class TreeSplit(Split):
    """In this split, contexts are ancestors. What `read` gives as tokens has a second row, of their heads."""

    def __init__(self, shards: Sequence[Shard], vocab_size: int, order: int, close: int) -> None:
        super().__init__(shards, vocab_size, Reach(order, memory=LONGEST_RECORD))
        self._close = close

    def read(self, blocks: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens, positions = super().read(blocks)
        return np.stack(
            [tokens, heads_in(tokens, self._close)], dtype=np.int32, casting="same_kind"
        ), positions

    def examples(self, tokens: np.ndarray, positions: np.ndarray) -> Examples:
        return tree_examples(tokens[0], tokens[1], positions, self._vocab_size, self._reach.order)


def shard_name(split: str, index: int) -> str:
    return f"{split}-{index:05}.parquet"


def describe_shard(name: str, ids: np.ndarray) -> dict[str, Any]:
    """Return the shard's entry in the manifest."""
    return {
        "file": name,
        "records": int(np.count_nonzero(ids == END)),
        "tokens": len(ids),
        "oov": int(np.count_nonzero(ids == UNKNOWN)),
        "sha256": hashlib.sha256(ids.astype("<i4", copy=False).data).hexdigest(),
    }


def write_shard(folder: Folder, name: str, ids: np.ndarray, block_tokens: int) -> None:
    folder.put(name, as_parquet(pa.table({"token": pa.array(ids, pa.int32())}), block_tokens))
