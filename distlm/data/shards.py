"""Store a split as one stream of ids in Parquet shards.

A shard's row groups are called blocks. All but the last hold exactly `block_tokens` ids, so the manifest
alone says where any token is. Its footer repeats the manifest's hash of its ids, and each page has a
checksum, so a reader can trust a few blocks without reading the rest.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from distlm import randomness
from distlm.data.examples import NO_TEXT, Examples, Reach, examples_at
from distlm.data.tables import TableFile, as_parquet
from distlm.data.trees import LONGEST_RECORD, heads_in, tree_examples
from distlm.data.vocabulary import END, UNKNOWN
from distlm.errors import DamagedError
from distlm.store.folder import Folder
from distlm.store.threads import in_background

BLOCK_TOKENS, SHARD_BLOCKS = 2**14, 2**9
NO_RANGES = np.empty(0, np.int64)

_SAMPLED_BLOCKS = 128
_BLOCKS_IN_ORDER = 64
_MOST_OPEN = 256
_READERS = 16  # Threads help because requests to an object store mostly wait.
_CURE = "restore it from a copy, or delete the data and prepare it again"


@dataclass
class Shard:
    file: Folder
    tokens: int
    block_tokens: int
    sha256: str | None = None
    """The manifest gives this hash of the ids."""
    found_sha256: str | None = None
    """If the footer lacks the hash, this keeps it once the ids have been read."""

    def verify(self, stored: TableFile, footer: dict[bytes, bytes] | None) -> None:
        in_footer = (footer or {}).get(b"sha256", b"").decode(errors="replace")
        if self.sha256 and not (in_footer or self.found_sha256):
            digest = hashlib.sha256()
            for table in stored.in_parts(["token"], _BLOCKS_IN_ORDER):
                digest.update(_as_bytes(table["token"].to_numpy()))
            self.found_sha256 = digest.hexdigest()
        if self.sha256 and self.sha256 != (in_footer or self.found_sha256):
            self.found_sha256 = None
            raise DamagedError(f"{self.file} is not the shard that the manifest lists; {_CURE}")


class Split:
    """A split is read a few blocks at a time, as examples with the given reach.

    `skipped` has the start and the stop of each range of tokens that is no example, in order. Those tokens do
    not count in the size of their block, and a block that has no others is left out.
    """

    def __init__(
        self, shards: Sequence[Shard], vocab_size: int, reach: Reach, skipped: np.ndarray = NO_RANGES
    ) -> None:
        self._shards, self._vocab_size, self._reach, self._skipped = shards, vocab_size, reach, skipped
        self._files = [
            TableFile(shard.file, _CURE, at < _MOST_OPEN, is_listed=True) for at, shard in enumerate(shards)
        ]
        lengths = np.array([shard.tokens for shard in shards], np.int64)
        sizes = np.array([shard.block_tokens for shard in shards], np.int64)
        blocks = -(-lengths // sizes)
        self._first_blocks = np.concatenate([[0], np.cumsum(blocks)])
        stored_sizes = np.repeat(sizes, blocks)
        stored_sizes[self._first_blocks[1:] - 1] = (lengths - 1) % sizes + 1
        self._edges = np.append(0, np.cumsum(stored_sizes))
        if len(skipped):
            totals = np.cumsum(np.diff(skipped, prepend=0) * (np.arange(len(skipped)) % 2))
            stored_sizes -= np.diff(np.interp(self._edges, skipped, totals)).astype(np.int64)
        self._blocks = np.flatnonzero(stored_sizes)
        self.block_sizes = stored_sizes[self._blocks]
        self.tokens = int(self.block_sizes.sum())

    def repeat(self, held: np.ndarray, wanted: np.ndarray) -> None:
        """Repeat consecutive parts, which hold so many tokens each, until they have the tokens wanted.

        A part that is not repeated a whole number of times gives the rest from blocks all over it.
        """
        edges, places, sizes = np.cumsum(self.block_sizes).searchsorted(held.cumsum(), "right"), [], []
        for own, has, needs in zip(np.split(np.arange(edges[-1]), edges[:-1]), held, wanted, strict=True):
            shuffled = randomness.generator(("repeats",)).permutation(own)
            places.append(np.concatenate([np.tile(own, needs // has), shuffled]))
            sizes.append(np.diff(self.block_sizes[places[-1]].cumsum().clip(max=needs), prepend=0))
        is_used = (all_sizes := np.concatenate(sizes)) > 0
        self._blocks, self.block_sizes = self._blocks[np.concatenate(places)[is_used]], all_sizes[is_used]
        self.tokens = int(wanted.sum())

    def read(self, blocks: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the blocks' ids, each block after its preceding context, and the targets' positions."""
        history, wanted = self._reach.history, self._blocks.take(blocks).tolist()
        found = self._read_blocks(sorted({*wanted, *(block - 1 for block in wanted if block)}))
        parts, positions, end = [], [], 0
        for block, size in zip(wanted, self.block_sizes.take(blocks), strict=True):
            before = found[block - 1][-history:] if block else np.empty(0, np.int32)
            parts += [np.full(history - len(before), NO_TEXT, np.int32), before, found[block]]
            start, end = end + history, end + history + len(parts[-1])
            positions.append(np.arange(start, end, dtype=np.int32))
            if len(self._skipped):
                places = np.arange(self._edges[block], self._edges[block + 1])
                positions[-1] = positions[-1][self._skipped.searchsorted(places, "right") % 2 == 0]
            positions[-1] = positions[-1][:size]
        return np.concatenate(parts), np.concatenate(positions)

    def records(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield all the stored ids in order, some whole records at a time, and how many words each has."""
        blocks, rest = range(len(self._edges) - 1), np.empty(0, np.int32)
        for first in blocks[::_BLOCKS_IN_ORDER]:
            ids = np.concatenate(
                [rest, *self._read_blocks(blocks[first : first + _BLOCKS_IN_ORDER]).values()]
            )
            ends = np.flatnonzero(ids == END)
            ids, rest = np.split(ids, [ends.max(initial=-1) + 1])
            yield ids, np.diff(ends, prepend=-1) - 1

    def verify(self) -> None:
        """Verify every shard now, rather than when it is first read."""
        self._read_blocks(self._first_blocks[:-1].tolist())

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

    def _read_blocks(self, blocks: Sequence[int]) -> dict[int, np.ndarray]:
        """Read the blocks, which must be in ascending order, with one task for each shard."""
        by_shard = itertools.groupby(blocks, lambda at: self._first_blocks.searchsorted(at, "right") - 1)
        reads: list[Future[list[np.ndarray]]] = []
        for shard, group in by_shard:
            if len(reads) >= _READERS:
                reads[-_READERS].result()
            reads.append(in_background(partial(self._read_from, int(shard), list(group))))
        return dict(zip(blocks, (ids for read in reads for ids in read.result()), strict=True))

    def _read_from(self, number: int, blocks: list[int]) -> list[np.ndarray]:
        shard, stored, wanted = self._shards[number], self._files[number], np.array(blocks)
        sizes = self._edges[wanted + 1] - self._edges[wanted]
        table = stored.read(groups=lambda _: wanted - self._first_blocks[number])
        shard.verify(stored, table.schema.metadata)
        if len(table) != sizes.sum():
            raise DamagedError(f"{shard.file} is not as long as the manifest says; {_CURE}")
        return np.split(table["token"].to_numpy(), np.cumsum(sizes)[:-1])


class TreeSplit(Split):
    """In this split, contexts are ancestors. What `read` gives as tokens has a second row, of their heads."""

    def __init__(
        self, shards: Sequence[Shard], vocab_size: int, order: int, close: int, skipped: np.ndarray
    ) -> None:
        super().__init__(shards, vocab_size, Reach(order, memory=LONGEST_RECORD), skipped)
        self._close = close

    def read(self, blocks: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens, positions = super().read(blocks)
        heads = heads_in(tokens, self._close)
        return np.stack([tokens, heads], dtype=np.int32, casting="same_kind"), positions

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
        "sha256": hashlib.sha256(_as_bytes(ids)).hexdigest(),
    }


def write_shard(folder: Folder, name: str, ids: np.ndarray, block_tokens: int) -> dict[str, Any]:
    """Store a shard, and return its entry in the manifest."""
    entry = describe_shard(name, ids)
    table = pa.table({"token": pa.array(ids, pa.int32())}, metadata={"sha256": entry["sha256"]})
    folder.put(name, as_parquet(table, block_tokens))
    return entry


def _as_bytes(ids: np.ndarray) -> memoryview:
    return ids.astype("<i4", copy=False).data
