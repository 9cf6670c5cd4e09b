"""The words that a model knows, their ids and their counts in the training split."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.corpus.tables import as_parquet, read_table
from distlm.corpus.tokenizers import Tokenizer
from distlm.corpus.tokens import spelling, with_end_marks
from distlm.errors import DamagedError
from distlm.store.folder import Folder

END, UNKNOWN = 0, 1
SPECIAL_WORDS = ("</s>", "<unk>")
MARKS = ("<unk>", "<s>", "</s>")
"""Tokens that read as the unknown word: nothing in the text starts or ends a record."""

FILE = "vocabulary.parquet"
_CURE = "restore it from a copy"
_LOOKUP_COST = 20  # of a token in Python, against a word of the vocabulary in Arrow


class StoredVocabulary(NamedTuple):
    """What prepared data or a model holds of one."""

    description: dict[str, Any]
    """In its manifest."""
    files: dict[str, bytes]


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Ids 0 and 1 are the end mark and the unknown word."""

    words: pa.Array
    counts: np.ndarray
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def ids(self) -> dict[str, int]:
        ids = {word: index for index, word in enumerate(self.words.to_pylist())}
        return ids | dict.fromkeys(MARKS, UNKNOWN)

    @cached_property
    def description(self) -> dict[str, Any]:
        """For a manifest. The fingerprint is equal for vocabularies that turn any text into the same ids."""
        digest = hashlib.sha256(json.dumps(self.tokenizer.description, sort_keys=True).encode())
        content, edges = spelling(self.words)
        digest.update(edges.astype("<i8", copy=False).data)
        digest.update(content.data)
        return {
            "vocab_size": len(self),
            "vocab_fingerprint": digest.hexdigest()[:16],
            "tokenizer": self.tokenizer.description,
        }

    def id_of(self, token: str) -> int:
        return self.ids.get(token, UNKNOWN)

    def unknown_words(self, records: pa.Array) -> list[str]:
        """The tokens that read as the unknown word, in order."""
        found = []
        for tokens in self.tokenizer.in_pieces(records):
            is_unknown = np.array([self.id_of(word) == UNKNOWN for word in tokens.words.to_pylist()], bool)
            found += tokens.words.take(tokens.indices[is_unknown[tokens.indices]]).to_pylist()
        return found

    def encode(self, records: pa.Array) -> np.ndarray:
        """The records' ids, with an end mark after each that is not blank."""
        return with_end_marks(*self.ids_and_lengths(records), END)

    def ids_and_lengths(self, records: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The records' ids one after another, without marks, and how many each record has."""
        ids, lengths = [], np.zeros(len(records), np.int64)
        for tokens in self.tokenizer.in_pieces(records):
            lengths += tokens.lengths
            if len(tokens.indices) * _LOOKUP_COST < len(self):
                words = tokens.words.take(tokens.indices).to_pylist()
                ids.append(np.array([self.ids.get(word, UNKNOWN) for word in words], np.int32))
            else:
                ids.append(ids_of(tokens.words, self.words)[tokens.indices])
        return np.concatenate(ids), lengths

    def stored(self) -> StoredVocabulary:
        table = pa.table({"word": self.words, "count": self.counts})
        return StoredVocabulary(self.description, {FILE: as_parquet(table), **self.tokenizer.files()})

    @classmethod
    def load(cls, folder: Folder, manifest: dict[str, Any]) -> "Vocabulary":
        """From prepared data or a model."""
        words = read_table(folder / FILE, _CURE, ["word"])["word"].combine_chunks()
        found = cls(words, load_counts(folder), Tokenizer.load(folder, manifest["tokenizer"]))
        if found.description["vocab_fingerprint"] != manifest["vocab_fingerprint"]:
            raise DamagedError(f"{folder / FILE} is not this {manifest['kind']}'s; {_CURE}")
        return found


def ids_of(words: pa.Array, vocabulary: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """It makes a hash table of `words`, since the vocabulary may be far larger."""
    first, ids = len(SPECIAL_WORDS), np.full(len(words), UNKNOWN, np.int32)
    places = pc.index_in(vocabulary[first:], words).fill_null(-1).to_numpy()
    found = np.flatnonzero(places >= 0)
    ids[places[found]] = first + found
    return ids


def is_word(tokens: pa.Array) -> pa.Array:
    return pc.invert(pc.is_in(tokens, pa.array(MARKS, tokens.type)))


def load_counts(folder: Folder) -> np.ndarray:
    """The counts without the words, which a worker has no use for."""
    return read_table(folder / FILE, _CURE, ["count"])["count"].to_numpy()


def log_unigram(counts: np.ndarray) -> np.ndarray:
    """Each word's log probability, with one added to every count."""
    return np.log((counts + 1) / (counts.sum() + len(counts)))
