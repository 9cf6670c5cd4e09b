"""Store tokenised text that has no vocabulary yet, as a table of words and a stream of its rows.

A chunk is such text as it was read. A part is what one split takes from a chunk. Once there is a vocabulary,
each shard is assembled from ranges of the parts.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distlm.data.copies import FEWEST_TOKENS, Keys, Words, text_hashes
from distlm.data.dataset import WORKSPACE
from distlm.data.shards import describe_shard, write_shard
from distlm.data.tables import as_parquet, read_table
from distlm.data.tokenizers import Tokenizer
from distlm.data.tokens import MARKS, Tokens, record_bytes, with_end_marks
from distlm.data.vocabulary import END, UNKNOWN, ids_of
from distlm.data.vocabulary import FILE as VOCABULARY
from distlm.data.workspace import Receipt, Workspace
from distlm.store.folder import Folder

PIECES = "pieces"
"""This folder of the workspace holds the chunks. Their names tell their input, so they outlive an origin."""
CURE = f"delete the {WORKSPACE} folder, and run the same command again"

_BUCKETS = 256  # There are no more because each partition reads a little of every chunk or part.
_WORD_GROUP, _TOKEN_GROUP = 2**13, 2**18
_END_ROW = -1


def partitions(rows: int, most_rows: int) -> list[range]:
    """Divide the buckets into ranges, among which some rows fall evenly."""
    count = min(rows // most_rows + 1, _BUCKETS)
    return [range(*pair) for pair in itertools.pairwise(_BUCKETS * at // count for at in range(count + 1))]


def read_buckets(file: Folder, buckets: range) -> pa.Table:
    """Read some buckets of a table that is sorted by its first column, `bucket`, and skip the rest."""

    def overlapping(stored: pq.FileMetaData) -> list[int]:
        groups = range(stored.num_row_groups if stored.num_rows else 0)
        bounds = (stored.row_group(at).column(0).statistics for at in groups)
        return [at for at, own in enumerate(bounds) if own.max >= buckets.start and own.min < buckets.stop]

    table = read_table(file, CURE, groups=overlapping)
    found = table["bucket"].to_numpy()
    return table[np.count_nonzero(found < buckets.start) : np.count_nonzero(found < buckets.stop)]


def _bucket_of(hashes: np.ndarray) -> np.ndarray:
    """Return the leading byte of each hash."""
    return hashes.view(np.uint8)[7::8].copy()


class Chunk(NamedTuple):
    """A chunk holds consecutive records of the input that was given for one split."""

    name: str
    split: str
    records: int
    tokens: int
    keys: int

    def keys_in(self, folder: Folder, buckets: range) -> tuple[Keys, np.ndarray]:
        """Read the keys in `buckets`, and which records are too long to recur by chance."""
        file, edge_bytes = folder / f"{self.name}.keys", 8 * (_BUCKETS + 1)

        def read() -> tuple[Keys, np.ndarray]:
            with file.open() as stored:
                tail = stored.read_at(edge_bytes + -(-self.records // 8), 12 * self.keys)
                start, stop = np.frombuffer(tail[:edge_bytes], "<i8")[[buckets.start, buckets.stop]].tolist()
                values = np.frombuffer(stored.read_at(8 * (stop - start), 8 * start), "<u8")
                records = np.frombuffer(stored.read_at(4 * (stop - start), 8 * self.keys + 4 * start), "<i4")
            is_long = np.unpackbits(np.frombuffer(tail[edge_bytes:], np.uint8), count=self.records)
            return Keys(values, records), is_long.view(bool)

        return file.with_retries(read)


def store_chunk(
    folder: Folder,
    name: str,
    split: str,
    records: pa.Array,
    tokenizer: Tokenizer,
    keep_blank: bool,
    with_keys: bool,
) -> Chunk:
    """Tokenise and store records. The text says which are blank, so any tokenizer gives the same splits."""
    texts = pc.utf8_trim_whitespace(records)
    if not keep_blank and (is_filled := pc.not_equal(texts, "")).false_count:
        records, texts = records.filter(is_filled), texts.filter(is_filled)
    tokens = tokenizer(records)
    words = Words(tokens.words)
    tables = {
        "words": {"bucket": _bucket_of(words.hashes), "word": tokens.words},
        "tokens": {"row": tokens.indices},
        "records": {
            "length": tokens.lengths.astype(np.int32),
            "is_kept": (tokens.lengths > 0) | keep_blank,
            "bytes": record_bytes(texts),
            "hash": text_hashes(texts),
        },
    }
    for kind, columns in tables.items():
        folder.put(f"{name}.{kind}", as_parquet(pa.table(columns), compression="none"))
    keys = _store_keys(folder / f"{name}.keys", words, tokens) if with_keys else 0
    return Chunk(name, split, len(texts), len(tokens.indices), keys)


def _store_keys(file: Folder, words: Words, tokens: Tokens) -> int:
    """Store the keys by bucket, their records, the buckets' edges, and which records are long.

    They are plain arrays, because there is a key for every other token, and Parquet would be too slow.
    """
    keys, records = words.keys(tokens.indices, tokens.lengths)
    order = _bucket_of(keys).argsort(kind="stable")
    keys, records = keys.take(order), records.take(order)
    edges = np.append(_bucket_of(keys).searchsorted(np.arange(_BUCKETS, dtype=np.uint8)), len(keys))
    is_long = np.packbits(tokens.lengths >= FEWEST_TOKENS)
    arrays: list[Any] = [array.view(np.uint8).data for array in (keys, records, edges, is_long)]
    file.put_chunks("", lambda: arrays)
    return len(keys)


class Part(NamedTuple):
    """`tokens` includes the records' end marks, and so does `text_bytes`, as a byte each."""

    name: str
    split: str
    records: int
    tokens: int
    words: int
    reserved: dict[str, int]
    """This counts each of the tokens, such as `<s>`, that are read as the unknown word."""
    text_bytes: int
    text_hash: int
    """This is the sum of the hashes of the records' text."""

    def ids(
        self, folder: Folder, start: int, stop: int, vocabulary: pa.ChunkedArray
    ) -> tuple[np.ndarray, int]:
        """Read a range of the part's tokens, as ids in the vocabulary. Also count unknown words' bytes."""
        words = read_table(folder / f"{self.name}.words", CURE, ["word"])["word"].combine_chunks()
        groups = range(start // _TOKEN_GROUP, -(-stop // _TOKEN_GROUP))
        rows = read_table(folder / f"{self.name}.tokens", CURE, groups=lambda _: groups)["row"]
        rows = rows.slice(start % _TOKEN_GROUP, stop - start).to_numpy()
        ids = np.append(ids_of(words, vocabulary), np.int32(END)).take(rows)
        return ids, int(pc.binary_length(words).to_numpy()[rows[ids == UNKNOWN]].sum())


def store_part(
    folder: Folder, name: str, split: str, words: pa.Table, indices: np.ndarray, records: pa.Table
) -> Part:
    """Store some `records` of a chunk, whose tokens are `indices` into its `words`."""
    counts = np.bincount(indices, minlength=len(words))
    used, rows = np.flatnonzero(counts), np.empty(len(words), np.int32)
    used = used[np.argsort(words["bucket"].to_numpy()[used], kind="stable")]
    rows[used] = np.arange(len(used))
    table = words.take(used).append_column("count", [counts[used]])
    stream = with_end_marks(rows.take(indices), records["length"].to_numpy(), _END_ROW, keep_blank=True)
    folder.put(f"{name}.words", as_parquet(table, _WORD_GROUP, "lz4"))
    folder.put(f"{name}.tokens", as_parquet(pa.table({"row": stream}), _TOKEN_GROUP, "lz4"))
    reserved = {mark: int(counts[np.asarray(pc.equal(words["word"], mark))].sum()) for mark in MARKS}
    size, text_hash = (int(records[column].to_numpy().sum()) for column in ("bytes", "hash"))
    return Part(name, split, len(records), len(stream), len(used), reserved, size, text_hash)


Range = tuple[Part, int, int]


def shard_ranges(parts: list[Part], shard_tokens: int) -> Iterator[list[Range]]:
    """Yield each shard's ranges. All but the last are full, however the input was divided."""
    ranges, room = list[Range](), shard_tokens
    for part in parts:
        start = 0
        while start < part.tokens:
            stop = min(part.tokens, start + room)
            ranges.append((part, start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield ranges
                ranges, room = [], shard_tokens
    if ranges:
        yield ranges


def encode_shard(
    work: Workspace, block_tokens: int, is_stored: bool, shard: tuple[str, list[Range]]
) -> Receipt:
    """Return a shard's entry in the manifest. Without `is_stored` it is only described, to compare it."""
    name, ranges = shard
    words = read_table(work.own / VOCABULARY, CURE, ["word"])["word"]
    found = (part.ids(work.own, start, stop, words) for part, start, stop in ranges)
    runs, unknown_bytes = zip(*found, strict=True)
    ids = np.concatenate(runs)
    work.check()
    entry = write_shard(work.out, name, ids, block_tokens) if is_stored else describe_shard(name, ids)
    return entry | {"unknown_bytes": sum(unknown_bytes)}
