"""Divide the records among the splits, and leave out of training the copies of those that are held out.

A split that no file gives is drawn from the training input, as passages of consecutive records. The records
are cut into stretches, and each stretch gives each split one passage, of exactly its share. The stretches
grow as they go on, so a larger corpus has both more passages and longer ones. Their places do not depend on
what follows, so text that is added at the end moves no records but those of the last stretch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distlm.data.copies import KeySet, Matches, places_of_copies
from distlm.data.dataset import SPLITS
from distlm.data.preparation.parts import CURE, Chunk, read_buckets, store_part
from distlm.data.tables import as_parquet, read_table
from distlm.data.workspace import Workspace
from distlm.store.folder import Folder

TRAIN, VALID, TEST = range(3)
"""These are the splits' places in `SPLITS`."""

_FIRST_STRETCH = 20
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples are spread evenly, and follow no period that the text may have.

PARTITION_KEYS = 2**23
_COPY_GROUP = 2**13


class Passages(NamedTuple):
    """The records from `edges[i]` up to `edges[i + 1]` belong to the split numbered `splits[i]`."""

    edges: np.ndarray
    splits: np.ndarray

    @classmethod
    def drawn(cls, records: int, valid: float, test: float) -> "Passages":
        count = math.ceil(math.sqrt(records / _FIRST_STRETCH))
        edges = np.minimum(_FIRST_STRETCH * np.arange(count + 1) ** 2, records)
        sizes = np.diff(edges)
        valids, tests = (np.diff((edges * share + 0.5).astype(np.int64)) for share in (valid, test))
        tests = np.minimum(tests, sizes - valids)
        # Each passage has a half of its stretch, unless it needs more, so one share does not move the other.
        middles = np.clip(sizes // 2, valids, sizes - tests)
        spare = np.stack([middles - valids, sizes - middles - tests])
        before = (spare * ((np.arange(count) + 1) * _GOLDEN % 1)).astype(np.int64)
        after = spare - before
        lengths = np.stack([before[0], valids, after[0] + before[1], tests, after[1]], axis=1)
        splits = np.tile(np.array([TRAIN, VALID, TRAIN, TEST, TRAIN], np.int8), count)
        return cls(np.append(0, np.cumsum(lengths)), splits)

    @classmethod
    def whole(cls, records: int, split: int) -> "Passages":
        return cls(np.array([0, records]), np.array([split], np.int8))

    def within(self, start: int, stop: int) -> "Passages":
        edges = self.edges.clip(start, stop) - start
        kept = np.flatnonzero(np.diff(edges))
        return Passages(np.append(0, edges[kept + 1]), self.splits[kept])

    def of_records(self) -> np.ndarray:
        """Return the split of each record."""
        return np.repeat(self.splits, np.diff(self.edges))


@dataclass(frozen=True)
class Match:
    """This task stores the training records that share a key in `buckets` with a held-out record."""

    work: Workspace
    chunks: list[tuple[Chunk, Passages]]
    buckets: range

    @property
    def result(self) -> Folder:
        return self.work.own / f"copies-{self.buckets.start}-{self.buckets.stop}.parquet"

    def __call__(self) -> Iterator[int]:
        guarded = []
        for chunk, passages in self.chunks:
            if (passages.splits != TRAIN).any():
                keys, is_long = chunk.keys_in(self.work.pieces, self.buckets)
                guarded.append(keys.values[(is_long & (passages.of_records() != TRAIN)).take(keys.records)])
        held_out, found = KeySet(guarded), []
        for number, (chunk, passages) in enumerate(self.chunks):
            keys, _ = chunk.keys_in(self.work.pieces, self.buckets)
            values, records = held_out.matches(keys, passages.of_records() == TRAIN)
            file = self.work.pieces / f"{chunk.name}.records"
            about = read_table(file, CURE, ["hash", "length"], None if len(records) else lambda _: ())
            texts, lengths = (column.to_numpy()[records] for column in about.columns)
            found.append(Matches(values, records + np.int64(number << 32), texts, lengths))
        chunks, records = np.divmod(places_of_copies(found), 2**32)
        self.result.put("", as_parquet(pa.table({"bucket": chunks, "record": records}), _COPY_GROUP))
        yield 0


@dataclass(frozen=True)
class Divide:
    """This task divides a chunk into a part for each split. Its result also counts the copies."""

    work: Workspace
    number: int
    chunk: Chunk
    passages: Passages
    copies: list[Folder]
    """These are the results of the matches, in which the chunk's number is its bucket."""

    @property
    def result(self) -> Folder:
        return self.work.own / f"divided-{self.number}.json"

    def __call__(self) -> Iterator[int]:
        words, tokens, records = (
            read_table(self.work.pieces / f"{self.chunk.name}.{kind}", CURE)
            for kind in ("words", "tokens", "records")
        )
        splits, is_copy = self.passages.of_records(), np.zeros(len(records), bool)
        for file in self.copies:
            is_copy[read_buckets(file, range(self.number, self.number + 1))["record"].to_numpy()] = True
        splits[is_copy | ~records["is_kept"].to_numpy()] = -1
        stream, parts = tokens["row"].to_numpy(), []
        of_tokens = np.repeat(splits, records["length"].to_numpy())
        for number, split in enumerate(SPLITS):
            if (is_own := splits == number).any():
                name, own = f"{self.chunk.name}-{split}", stream[of_tokens == number]
                parts.append(store_part(self.work.own, name, split, words, own, records.filter(is_own)))
        self.result.put_json("", {"parts": parts, "copies": int(is_copy.sum())})
        yield len(stream)
