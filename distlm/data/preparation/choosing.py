"""Choose the vocabulary by the counts, or take it from `vocab.source`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from distlm.config.schema import PrepareConfig, TokenizerConfig, VocabConfig
from distlm.data.dataset import Dataset
from distlm.data.preparation.merge import commonest, count_table, order_by_count, sum_counts
from distlm.data.preparation.parts import CURE, Part
from distlm.data.preparation.word_lists import read_word_list
from distlm.data.tables import read_table
from distlm.data.tokenizers import Tokenizer
from distlm.data.vocabulary import SPECIAL_WORDS, Vocabulary, ids_of, is_word
from distlm.errors import UserError
from distlm.store.folder import MANIFEST, Folder
from distlm.store.model_folder import StoredModel

_SPECIALS = pa.array(SPECIAL_WORDS, pa.large_string())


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
