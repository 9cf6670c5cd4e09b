"""Sum the words' counts over all parts, and choose the vocabulary by them or take it from `vocab.source`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import PrepareConfig, TokenizerConfig, VocabConfig
from distlm.data.dataset import Dataset
from distlm.data.preparation.parts import CURE, Part
from distlm.data.preparation.word_lists import read_word_list
from distlm.data.tables import as_parquet, read_table
from distlm.data.tokenizers import Tokenizer
from distlm.data.vocabulary import SPECIAL_WORDS, UNKNOWN, Vocabulary, ids_of, is_word
from distlm.data.workspace import Workspace
from distlm.errors import UserError
from distlm.store.folder import MANIFEST, Folder
from distlm.store.model_folder import StoredModel

PARTITION_WORDS = 2**20
GIVEN = "given.parquet"
"""This file in the workspace holds the words of `vocab.source`."""

_SPECIALS = pa.array(SPECIAL_WORDS, pa.large_string())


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


def given_vocabulary(config: PrepareConfig) -> Vocabulary | None:
    if not config.vocab.source:
        return None
    source = Folder(config.vocab.source)
    if (entry := source.entry()) is None or (entry.is_folder and not source.is_file(MANIFEST)):
        raise UserError(f"vocab.source={source} is not prepared data, a model, a run or a word list")
    return _stored_vocabulary(source, config.tokenizer) if entry.is_folder else read_word_list(entry, config)


def _stored_vocabulary(source: Folder, asked: TokenizerConfig) -> Vocabulary:
    if source.kind() in ("run", "model"):
        found = StoredModel.read_whole(source, Vocabulary.of_model)
    else:
        found = Dataset(source).vocabulary()
    if asked != TokenizerConfig() and Tokenizer.configured(asked) != found.tokenizer:
        raise UserError(
            f"{source} has another tokenizer, which vocab.source keeps; drop the tokenizer settings"
        )
    return found


def recount_vocabulary(given: Vocabulary, members: list[Folder], parts: list[Part]) -> Vocabulary:
    table = pa.concat_tables(read_table(file, CURE) for file in members)
    counts = np.zeros(len(given), np.int64)
    counts[ids_of(table["word"].combine_chunks(), given.words)] = table["train"].to_numpy()
    return replace(given, counts=_with_specials(counts[len(SPECIAL_WORDS) :], parts))


def choose_vocabulary(
    members: list[Folder], parts: list[Part], config: VocabConfig, tokenizer: Tokenizer
) -> Vocabulary:
    """Build the vocabulary. Held-out text may decide its words, but never their order or counts."""
    table = read_table(members[0], CURE)
    for file in members[1:]:
        table = commonest(pa.concat_tables([table, read_table(file, CURE)]), config.max_size)
    if config.min_count == 0 and len(own := tokenizer.own_words()):
        unseen = np.zeros(len(own), np.int64)
        table = sum_counts([table, count_table(own, unseen, unseen).filter(is_word(own))])
        table = commonest(table, config.max_size)
    if not len(table):
        raise UserError(f"no word occurs vocab.min_count={config.min_count} times; lower it")
    # Copy one column at a time to save memory, because there may be millions of words.
    words, counts = table["word"], table["train"]
    del table
    words = _contiguous(words)
    counts = _contiguous(counts)
    order = order_by_count(pa.table({"word": words, "train": counts}), "train")
    counts = _with_specials(counts.take(order).to_numpy(), parts)
    words = _contiguous(words.take(order))
    return Vocabulary(pa.concat_arrays([_SPECIALS, words]), counts, tokenizer)


def _contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    pa.default_memory_pool().release_unused()
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _with_specials(counts: np.ndarray, parts: list[Part]) -> np.ndarray:
    training = [part for part in parts if part.split == "train"]
    ends, tokens = sum(part.records for part in training), sum(part.tokens for part in training)
    return np.concatenate([[ends, tokens - ends - counts.sum()], counts])
