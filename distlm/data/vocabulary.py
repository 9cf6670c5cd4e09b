"""A vocabulary holds the words that a model knows, their ids, and their counts in the training split."""

import hashlib
import itertools
import json
from array import array
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.tables import as_parquet, read_table
from distlm.data.tokenizers import Tokenizer
from distlm.data.tokens import MARKS, as_records, string_buffers, with_end_marks
from distlm.data.words import closed_up
from distlm.errors import DamagedError
from distlm.memo import Memo
from distlm.store.folder import Folder
from distlm.store.model_folder import StoredModel, StoredVocabulary

END, UNKNOWN = 0, 1
SPECIAL_WORDS = ("</s>", "<unk>")

FILE = "vocabulary.parquet"
_CURE = "restore it from a copy"
_LOOKUP_COST = 20  # Looking up a token in Python costs as much as scanning 20 words in Arrow.
_SHORT_CHARACTERS, _KEPT_CHARACTERS = 2**16, 2**21
_PACKED_END = array("q", [END]).tobytes()


class Encoded(NamedTuple):
    ids: np.ndarray
    """These are the records' concatenated ids, without end marks."""
    lengths: np.ndarray
    """Each record has this many tokens."""
    unknown_bytes: np.ndarray
    """Each unknown token in turn has this many UTF-8 bytes."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Ids 0 and 1 are the end mark and the unknown word."""

    words: pa.Array
    counts: np.ndarray
    tokenizer: Tokenizer
    reading: dict[str, Any] = field(default_factory=dict)
    """The training text was read with these settings, where that is known."""

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def ids(self) -> dict[str, int]:
        ids = {word: index for index, word in enumerate(self.words.to_pylist())}
        return ids | dict.fromkeys(MARKS, UNKNOWN)

    @cached_property
    def description(self) -> dict[str, Any]:
        """Return the manifest's entries. Equal fingerprints mean the same words and the same tokenizer.

        Its rules may differ, so that a corpus that is prepared again still fits the models trained on it.
        """
        tokenizer = replace(self.tokenizer, rules=1).description
        digest = hashlib.sha256(json.dumps(tokenizer, sort_keys=True).encode())
        content, edges = string_buffers(self.words)
        digest.update(edges.astype("<i8", copy=False).data)
        digest.update(content.data)
        return {
            "vocab_size": len(self),
            "vocab_fingerprint": digest.hexdigest()[:16],
            "tokenizer": self.tokenizer.description,
            "reading": self.reading,
        }

    def id_of(self, token: str) -> int:
        return self.ids.get(token, UNKNOWN)

    def ids_in(self, text: str, end: bool = False) -> np.ndarray:
        """Return the ids of one text, and perhaps an end mark. For a short text this is the quickest way."""
        if len(text) > _SHORT_CHARACTERS:
            return np.append(self.ids_and_lengths(as_records([text]))[0], np.full(int(end), END))
        if self.tokenizer.definition:
            return np.array([*map(self.id_of, self.tokenizer.split(text)), *[END] * end], np.int64)
        text = closed_up(text) if self.tokenizer.closes_rows else text
        packed = b"".join(map(self._chunks.__getitem__, _chunks_of(text)))
        return np.frombuffer(packed + _PACKED_END * end, np.int64)

    @cached_property
    def _chunks(self) -> Memo[str, bytes]:
        """This maps text without spaces to its ids, as bytes, because those are the quickest to join."""
        split, find, unknown = self.tokenizer.split, self.ids.get, itertools.repeat(UNKNOWN)
        return Memo(
            lambda chunk: array("q", map(find, split(chunk), unknown)).tobytes(), _KEPT_CHARACTERS, len
        )

    def unknown_words(self, records: pa.Array) -> list[str]:
        """Return the records' tokens that are read as the unknown word, in order."""
        found = []
        for tokens in self.tokenizer.in_pieces(records):
            is_unknown = np.array([self.id_of(word) == UNKNOWN for word in tokens.words.to_pylist()], bool)
            found += tokens.words.take(tokens.indices[is_unknown[tokens.indices]]).to_pylist()
        return found

    def encode(self, records: pa.Array, keep_blank: bool = False) -> np.ndarray:
        """Return the records' ids, with an end mark after each. By default a blank record is left out."""
        ids, lengths, _ = self.ids_and_lengths(records)
        return with_end_marks(ids, lengths, END, keep_blank)

    def ids_and_lengths(self, records: pa.Array) -> Encoded:
        ids, lengths, unknown_bytes = [], np.zeros(len(records), np.int64), []
        for tokens in self.tokenizer.in_pieces(records):
            lengths += tokens.lengths
            if len(tokens.indices) * _LOOKUP_COST < len(self):
                words = tokens.words.take(tokens.indices).to_pylist()
                ids.append(np.array([self.ids.get(word, UNKNOWN) for word in words], np.int32))
            else:
                ids.append(ids_of(tokens.words, self.words).take(tokens.indices))
            unknown = tokens.indices[ids[-1] == UNKNOWN]
            unknown_bytes.append(pc.binary_length(tokens.words).to_numpy()[unknown])
        return Encoded(np.concatenate(ids), lengths, np.concatenate(unknown_bytes))

    def stored(self) -> StoredVocabulary:
        table = pa.table({"word": self.words, "count": self.counts})
        return StoredVocabulary(self.description, {FILE: as_parquet(table), **self.tokenizer.files()})

    @classmethod
    def load(cls, folder: Folder, manifest: dict[str, Any]) -> "Vocabulary":
        """Load the vocabulary of prepared data or of a model, and check it against the manifest."""
        words = read_table(folder / FILE, _CURE, ["word"])["word"].combine_chunks()
        tokenizer = Tokenizer.load(folder, manifest["tokenizer"])
        found = cls(words, load_counts(folder), tokenizer, manifest["reading"])
        if found.description["vocab_fingerprint"] != manifest["vocab_fingerprint"]:
            raise DamagedError(f"{folder / FILE} is not this {manifest['kind']}'s; {_CURE}")
        return found

    @classmethod
    def of_model(cls, stored: StoredModel) -> "Vocabulary":
        return cls.load(stored.folder, stored.manifest)


def _chunks_of(text: str) -> list[str]:
    """Cut at the commonest white space. Any other kind stays inside a chunk, for the tokenizer to judge."""
    return text.replace("\n", " ").replace("\t", " ").replace("\r", " ").split(" ")


def ids_of(words: pa.Array, vocabulary: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the ids of distinct `words`. They are hashed, because the vocabulary may be far larger."""
    first, ids = len(SPECIAL_WORDS), np.full(len(words), UNKNOWN, np.int32)
    places = pc.index_in(vocabulary[first:], words).fill_null(-1).to_numpy()
    found = np.flatnonzero(places >= 0)
    ids[places[found]] = first + found
    return ids


def union_of(vocabularies: list[Vocabulary]) -> Vocabulary:
    words = pc.dictionary_encode(pa.concat_arrays([each.words for each in vocabularies]))
    counts = np.bincount(words.indices, np.concatenate([each.counts for each in vocabularies]))
    means = (counts // len(vocabularies)).astype(np.int64)
    return Vocabulary(words.dictionary, means, vocabularies[0].tokenizer)


def is_word(tokens: pa.Array) -> pa.Array:
    return pc.invert(pc.is_in(tokens, pa.array(MARKS, tokens.type)))


def load_counts(folder: Folder) -> np.ndarray:
    """Load the counts alone, because a worker does not need the words."""
    return read_table(folder / FILE, _CURE, ["count"])["count"].to_numpy()


def log_unigram(counts: np.ndarray) -> np.ndarray:
    """Return each word's log probability under add-one smoothing."""
    return np.log((counts + 1) / (counts.sum() + len(counts)))
