"""A part is tokenised text that has no vocabulary yet: a table of words, and a stream of its rows."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distlm.corpus.dataset import WORKSPACE
from distlm.corpus.tables import as_parquet, read_table
from distlm.corpus.tokens import with_end_marks
from distlm.corpus.vocabulary import END, MARKS, UNKNOWN, ids_of
from distlm.store.folder import Folder

BUCKETS = 2**16
CURE = f"delete the {WORKSPACE} folder, and run the same command again"

_WORD_GROUP, _TOKEN_GROUP = 2**13, 2**18
_END_ROW = -1


class Part(NamedTuple):
    """A part holds consecutive records of one split. `tokens` includes their end marks."""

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

    def counts(self, folder: Folder, buckets: range) -> pa.Table:
        """Read the counts of the words in `buckets`. Words are sorted by bucket, so the rest is skipped."""

        def overlapping(stored: pq.FileMetaData) -> list[int]:
            bounds = (stored.row_group(at).column(0).statistics for at in range(stored.num_row_groups))
            return [
                at for at, each in enumerate(bounds) if each.max >= buckets.start and each.min < buckets.stop
            ]

        table = read_table(folder / f"{self.name}.words", CURE, groups=overlapping)
        start, stop = table["bucket"].to_numpy().astype(int).searchsorted([buckets.start, buckets.stop])
        return table[start:stop]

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
    folder: Folder,
    name: str,
    split: str,
    words: pa.Array,
    hashes: np.ndarray,
    indices: np.ndarray,
    lengths: np.ndarray,
    text: tuple[int, int],
) -> Part:
    """Store records of the given `lengths`, whose tokens are `indices` into `words` and `hashes`."""
    counts = np.bincount(indices, minlength=len(words))
    used = np.flatnonzero(counts)
    buckets = (hashes[used] % np.uint64(BUCKETS)).astype(np.uint16)
    order = np.argsort(buckets, kind="stable")
    used, rows = used[order], np.empty(len(words), np.int32)
    rows[used] = np.arange(len(used))
    table = pa.table({"bucket": buckets[order], "word": words.take(used), "count": counts[used]})
    stream = with_end_marks(rows.take(indices), lengths, _END_ROW, keep_blank=True)
    folder.put(f"{name}.words", as_parquet(table, _WORD_GROUP, "lz4"))
    folder.put(f"{name}.tokens", as_parquet(pa.table({"row": stream}), _TOKEN_GROUP, "lz4"))
    reserved = {mark: int(counts[np.asarray(pc.equal(words, mark))].sum()) for mark in MARKS}
    return Part(name, split, len(stream) - len(indices), len(stream), len(used), reserved, *text)
