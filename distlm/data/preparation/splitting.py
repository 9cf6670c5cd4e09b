"""Divide the records among the splits, and leave out of training the copies of those that are held out.

A split that no file gives is drawn from the training input, as passages of consecutive records. The records
are cut into stretches, and each stretch gives each split one passage, of exactly its share. The stretches
grow as they go on, so a larger corpus has both more passages and longer ones. Their places do not depend on
what follows, so text that is added at the end moves no records but those of the last stretch.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distlm.data.copies import KeySet, Matches, places_of_copies
from distlm.data.dataset import SPLITS
from distlm.data.preparation.parts import CURE, PIECES, Chunk, Part, partitions, read_buckets, store_part
from distlm.data.tables import as_parquet, read_table
from distlm.data.workspace import Receipt, Runner, Workspace

_TRAIN, _VALID, _TEST = range(3)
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
        splits = np.tile(np.array([_TRAIN, _VALID, _TRAIN, _TEST, _TRAIN], np.int8), count)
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


class _Placed(NamedTuple):
    number: int
    chunk: Chunk
    passages: Passages


def split_chunks(
    work: Workspace, run: Runner, chunks: list[Chunk], drawn: Mapping[str, float]
) -> tuple[list[Part], int]:
    """Return the splits' parts, and the number of copies left out. `drawn` has the shares to draw."""
    records = sum(chunk.records for chunk in chunks if chunk.split == "train")
    passages = Passages.drawn(records, drawn.get("valid", 0), drawn.get("test", 0))
    placed, start = list[_Placed](), 0
    for chunk in filter(lambda chunk: chunk.records, chunks):
        if chunk.split == "train":
            own = passages.within(start, start + chunk.records)
            start += chunk.records
        else:
            own = Passages.whole(chunk.records, SPLITS.index(chunk.split))
        placed.append(_Placed(len(placed), chunk, own))
    keys = sum(chunk.keys for chunk in chunks)
    ranges = partitions(keys, PARTITION_KEYS) if keys else []
    copy_files = work.map(run, "matching", partial(_match, work, placed), ranges)
    receipts = work.map(run, "splitting", partial(_divide, work, copy_files), placed)
    parts = [Part(*stored) for receipt in receipts for stored in receipt["parts"]]
    return parts, sum(receipt["copies"] for receipt in receipts)


def _match(work: Workspace, placed: list[_Placed], buckets: range) -> str:
    """Store the training records that share a key in `buckets` with held-out ones. Return the file's name."""
    folder, guarded = work.root / PIECES, []
    for _, chunk, passages in placed:
        if (passages.splits != _TRAIN).any():
            keys, is_long = chunk.keys_in(folder, buckets)
            guarded.append(keys.values[(is_long & (passages.of_records() != _TRAIN)).take(keys.records)])
    held_out, found = KeySet(guarded), []
    for number, chunk, passages in placed:
        keys, _ = chunk.keys_in(folder, buckets)
        values, records = held_out.matches(keys, passages.of_records() == _TRAIN)
        file = folder / f"{chunk.name}.records"
        about = read_table(file, CURE, ["hash", "length"], None if len(records) else lambda _: ())
        texts, lengths = (column.to_numpy()[records] for column in about.columns)
        found.append(Matches(values, records + np.int64(number << 32), texts, lengths))
    numbers, records = np.divmod(places_of_copies(found), 2**32)
    name = f"copies-{buckets.start}-{buckets.stop}.parquet"
    work.own.put(name, as_parquet(pa.table({"bucket": numbers, "record": records}), _COPY_GROUP))
    return name


def _divide(work: Workspace, copy_files: list[str], placed: _Placed) -> Receipt:
    """Store a chunk as a part for each split, less the copies. In their files, its number is their bucket."""
    number, chunk, passages = placed
    words, tokens, records = (
        read_table(work.root / f"{PIECES}/{chunk.name}.{kind}", CURE)
        for kind in ("words", "tokens", "records")
    )
    splits, is_copy = passages.of_records(), np.zeros(len(records), bool)
    for file in copy_files:
        is_copy[read_buckets(work.own / file, range(number, number + 1))["record"].to_numpy()] = True
    splits[is_copy | ~records["is_kept"].to_numpy()] = -1
    stream, parts = tokens["row"].to_numpy(), []
    of_tokens = np.repeat(splits, records["length"].to_numpy())
    for index, split in enumerate(SPLITS):
        if (is_own := splits == index).any():
            name, own = f"{chunk.name}-{split}", stream[of_tokens == index]
            parts.append(store_part(work.own, name, split, words, own, records.filter(is_own)))
    return {"parts": parts, "copies": int(is_copy.sum())}
