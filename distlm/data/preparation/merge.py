"""Sum each partition's word counts over all parts, and keep the vocabulary's words."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import VocabConfig
from distlm.data.preparation.parts import CURE, Part
from distlm.data.tables import as_parquet, read_table
from distlm.data.vocabulary import SPECIAL_WORDS, UNKNOWN, ids_of, is_word
from distlm.data.workspace import Workspace
from distlm.store.folder import Folder

PARTITION_WORDS = 2**20
GIVEN = "given.parquet"
"""This file in the workspace holds the words of `vocab.source`."""


@dataclass(frozen=True)
class Merge:
    """This task stores each kept `word`, its `train` count, and its `deciding` count over all parts."""

    work: Workspace
    parts: list[Part]
    buckets: range
    config: VocabConfig

    @property
    def result(self) -> Folder:
        return self.work.own / f"members-{self.buckets.start}-{self.buckets.stop}.parquet"

    def __call__(self) -> Iterator[int]:
        waiting, rows, summed = [], 0, 0
        for part in self.parts:
            found = part.counts(self.work.own, self.buckets)
            train = found["count"].to_numpy() * (part.split == "train")
            waiting.append(count_table(found["word"], train, found["count"]))
            if (rows := rows + len(found)) > max(PARTITION_WORDS, summed):
                waiting = [sum_counts(waiting)]
                rows, summed = 0, len(waiting[0])
        table = sum_counts(waiting)
        if self.config.source:
            given = read_table(self.work.own / GIVEN, CURE)["word"]
            table = table.filter(ids_of(table["word"].combine_chunks(), given) != UNKNOWN)
        else:
            table = table.filter(pc.greater_equal(table["deciding"], self.config.min_count))
            table = commonest(table.filter(is_word(table["word"])), self.config.max_size)
        self.result.put("", as_parquet(table))
        yield 0


def count_table(words: Iterable[str], train: Iterable[int], deciding: Iterable[int]) -> pa.Table:
    return pa.table({"word": words, "train": train, "deciding": deciding})


def sum_counts(tables: list[pa.Table]) -> pa.Table:
    """Sum the tables' counts into one row for each distinct word."""
    table = pa.concat_tables(tables)
    coded = pc.dictionary_encode(table["word"].combine_chunks())
    rows, size = coded.indices.to_numpy(), len(coded.dictionary)
    train, deciding = (
        np.bincount(rows, table[name].to_numpy(), size).astype(np.int64) for name in ("train", "deciding")
    )
    return count_table(coded.dictionary, train, deciding)


def order_by_count(table: pa.Table, column: str) -> pa.Array:
    """Return the order of the rows by descending count, with ties broken by spelling."""
    return pc.sort_indices(table, [(column, "descending"), ("word", "ascending")])


def commonest(table: pa.Table, max_size: int | None) -> pa.Table:
    if max_size is None or len(table) <= max_size - len(SPECIAL_WORDS):
        return table
    return table.take(order_by_count(table, "deciding")[: max_size - len(SPECIAL_WORDS)])
