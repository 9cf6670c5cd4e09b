"""Sum the words' counts over all parts, and choose the vocabulary by them or take it from `vocab.source`."""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import PrepareConfig, TokenizerConfig, VocabConfig
from distlm.data.dataset import Dataset
from distlm.data.preparation.parts import CURE, Part, partitions, read_buckets
from distlm.data.preparation.word_lists import read_word_list
from distlm.data.tables import as_parquet, read_table
from distlm.data.tokenizers import Tokenizer
from distlm.data.vocabulary import SPECIAL_WORDS, UNKNOWN, Vocabulary, ids_of, is_word
from distlm.data.workspace import Runner, Workspace
from distlm.errors import UserError
from distlm.store.folder import MANIFEST, Folder
from distlm.store.model_folder import StoredModel

PARTITION_WORDS = 2**20

_GIVEN = "given.parquet"
"""This file in the workspace holds the words of `vocab.source`."""
_SPECIALS = pa.array(SPECIAL_WORDS, pa.large_string())


def given_vocabulary(config: PrepareConfig) -> Vocabulary | None:
    """Return the vocabulary that `vocab.source` names, if it is set."""
    if not config.vocab.source:
        return None
    source = Folder(config.vocab.source)
    if (entry := source.entry()) is None or (entry.is_folder and not source.is_file(MANIFEST)):
        raise UserError(f"vocab.source={source} is not prepared data, a model, a run or a word list")
    if not entry.is_folder:
        return read_word_list(entry, config)
    if source.kind() in ("run", "model"):
        found = StoredModel.read_whole(source, Vocabulary.of_model)
    else:
        found = Dataset(source).vocabulary()
    if config.tokenizer != TokenizerConfig() and Tokenizer.configured(config.tokenizer) != found.tokenizer:
        raise UserError(
            f"{source} has another tokenizer, which vocab.source keeps; drop the tokenizer settings"
        )
    return found


def count_vocabulary(
    work: Workspace,
    run: Runner,
    parts: list[Part],
    config: VocabConfig,
    tokenizer: Tokenizer,
    given: Vocabulary | None,
) -> Vocabulary:
    """Count the given words, or choose some. Held-out text may decide them, but not their order or counts."""
    if given:
        work.own.put(_GIVEN, as_parquet(pa.table({"word": given.words})))
    deciding = [part for part in parts if part.split == "train" or config.count_on == "all"]
    ranges = partitions(sum(part.words for part in deciding), PARTITION_WORDS)
    files = work.map(run, "counting", partial(_count, work, deciding, config), ranges)
    tables = (read_table(work.own / file, CURE) for file in files)
    words, counts = _recounted(given.words, tables) if given else _chosen(tables, config, tokenizer)
    training = [part for part in parts if part.split == "train"]
    ends, tokens = sum(part.records for part in training), sum(part.tokens for part in training)
    return Vocabulary(words, np.concatenate([[ends, tokens - ends - counts.sum()], counts]), tokenizer)


def _count(work: Workspace, parts: list[Part], config: VocabConfig, buckets: range) -> str:
    """Store each kept `word` in `buckets` with its `train` and `deciding` counts. Return the file's name."""
    waiting, rows, summed = [], 0, 0
    for part in parts:
        found = read_buckets(work.own / f"{part.name}.words", buckets)
        train = found["count"].to_numpy() * (part.split == "train")
        waiting.append(pa.table({"word": found["word"], "train": train, "deciding": found["count"]}))
        if (rows := rows + len(found)) > max(PARTITION_WORDS, summed):
            waiting = [_summed(waiting)]
            rows, summed = 0, len(waiting[0])
    table = _summed(waiting)
    if config.source:
        given = read_table(work.own / _GIVEN, CURE)["word"]
        table = table.filter(ids_of(table["word"].combine_chunks(), given) != UNKNOWN)
    else:
        table = table.filter(pc.greater_equal(table["deciding"], config.min_count))
        table = _commonest(table.filter(is_word(table["word"])), config.max_size)
    name = f"members-{buckets.start}-{buckets.stop}.parquet"
    work.own.put(name, as_parquet(table))
    return name


def _recounted(words: pa.Array, tables: Iterator[pa.Table]) -> tuple[pa.Array, np.ndarray]:
    """Return the words, and the counts of all but the special ones."""
    table, counts = pa.concat_tables(tables), np.zeros(len(words), np.int64)
    counts[ids_of(table["word"].combine_chunks(), words)] = table["train"].to_numpy()
    return words, counts[len(SPECIAL_WORDS) :]


def _chosen(
    tables: Iterator[pa.Table], config: VocabConfig, tokenizer: Tokenizer
) -> tuple[pa.Array, np.ndarray]:
    """Return the vocabulary's words in order, and the counts of all but the special ones."""
    table = reduce(lambda kept, more: _commonest(pa.concat_tables([kept, more]), config.max_size), tables)
    if config.min_count == 0 and len(own := tokenizer.own_words()):
        zeros = np.zeros(len(own), np.int64)
        unseen = pa.table({"word": own, "train": zeros, "deciding": zeros}).filter(is_word(own))
        table = _commonest(_summed([table, unseen]), config.max_size)
    if not len(table):
        raise UserError(f"no word occurs vocab.min_count={config.min_count} times; lower it")
    # Copy one column at a time to save memory, because there may be millions of words.
    words, counts = table["word"], table["train"]
    del table
    words = _contiguous(words)
    counts = _contiguous(counts)
    order = _order_by_count(pa.table({"word": words, "train": counts}), "train")
    counts = counts.take(order).to_numpy()
    words = _contiguous(words.take(order))
    return pa.concat_arrays([_SPECIALS, words]), counts


def _contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    pa.default_memory_pool().release_unused()
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _summed(tables: list[pa.Table]) -> pa.Table:
    """Sum the tables' counts into one row for each distinct word."""
    table = pa.concat_tables(tables)
    coded = pc.dictionary_encode(table["word"].combine_chunks())
    rows, sums = coded.indices.to_numpy(), {}
    for name in ("train", "deciding"):
        sums[name] = np.bincount(rows, table[name].to_numpy(), len(coded.dictionary)).astype(np.int64)
    return pa.table({"word": coded.dictionary, **sums})


def _order_by_count(table: pa.Table, column: str) -> pa.Array:
    """Return the order of the rows by descending count, with ties broken by spelling."""
    return pc.sort_indices(table, [(column, "descending"), ("word", "ascending")])


def _commonest(table: pa.Table, max_size: int | None) -> pa.Table:
    if max_size is None or len(table) <= max_size - len(SPECIAL_WORDS):
        return table
    return table.take(_order_by_count(table, "deciding")[: max_size - len(SPECIAL_WORDS)])
