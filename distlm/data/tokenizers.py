"""Prepared data and models carry their tokenizer, so that new text is split in the same way."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distlm.config.schema import TokenizerConfig
from distlm.data import subwords
from distlm.data.patterns import replace_matches
from distlm.data.tokens import Tokens, as_records, from_buffers, string_buffers
from distlm.data.words import split_at_whitespace, split_into_words, words_in
from distlm.errors import DamagedError
from distlm.store.folder import Folder

ARPA = "arpa"
"""A model from an ARPA file has this tokenizer, which splits at ASCII white space alone, as KenLM does."""

_PIECE_BYTES = 3 * 2**19  # This exceeds a reader's batch, unless a record is very long.
_DIGIT = re.compile(r"\d")


@dataclass(frozen=True)
class Tokenizer:
    name: str = "words"
    lowercase: bool = False
    fold_digits: bool = False
    definition: str = field(default="", repr=False)
    """This is the JSON that defines an `hf` tokenizer. It is empty for the others."""

    @classmethod
    def configured(cls, config: TokenizerConfig) -> "Tokenizer":
        definition = subwords.fetch(config.path) if config.path else ""
        return cls(config.name, config.lowercase, config.fold_digits, definition)

    @classmethod
    def load(cls, folder: Folder, description: dict[str, Any]) -> "Tokenizer":
        is_stored = "sha256" in description and folder.is_file(subwords.FILE)
        definition = folder.get(subwords.FILE).decode(errors="replace") if is_stored else ""
        found = cls(description["name"], description["lowercase"], description["fold_digits"], definition)
        if found.description != description:
            raise DamagedError(f"{folder / subwords.FILE} is missing or damaged; restore it from a copy")
        return found

    @cached_property
    def description(self) -> dict[str, Any]:
        """Return the tokenizer's entry in a manifest."""
        stored = {"sha256": hashlib.sha256(self.definition.encode()).hexdigest()} if self.definition else {}
        return {"name": self.name, "lowercase": self.lowercase, "fold_digits": self.fold_digits, **stored}

    @property
    def folds(self) -> str:
        """Name what the tokenizer drops from a text, and its model therefore never has to predict."""
        return " and ".join(itertools.compress(("case", "digits"), (self.lowercase, self.fold_digits)))

    def files(self) -> dict[str, bytes]:
        return {subwords.FILE: self.definition.encode()} if self.definition else {}

    def own_words(self) -> pa.Array:
        """Return every token that this tokenizer can produce, or none if they are not a fixed set."""
        return subwords.words_of(self.definition) if self.definition else pa.array([], pa.large_string())

    def __call__(self, records: pa.Array) -> Tokens:
        if self.definition:
            return subwords.split_into_subwords(self._fold(records), self.definition)
        if self.name == "words":
            return split_into_words(records, self._fold)
        return split_at_whitespace(records, self._fold, only_ascii=self.name == ARPA)

    def split(self, text: str) -> list[str]:
        """Return one text's tokens. A call to Arrow takes a millisecond, so plain chunks stay in Python."""
        is_plain = text.isprintable() and " " not in text and "Σ" not in text and "İ" not in text
        if self.definition or not is_plain:  # Python and Arrow lower those two letters differently.
            tokens = self(as_records([text]))
            return list(tokens.words.take(tokens.indices).to_pylist())
        if self.name == "words":
            return words_in(text, self._fold_chunk)
        return [self._fold_chunk(text)] * bool(text)

    def _fold_chunk(self, chunk: str) -> str:
        chunk = chunk.lower() if self.lowercase else chunk
        return _DIGIT.sub("0", chunk) if self.fold_digits else chunk

    def in_pieces(self, records: pa.Array) -> Iterator[Tokens]:
        """Tokenise long text in pieces cut at spaces, because it takes many times the text's memory.

        Each piece has a length for every record. Subwords may depend on the spaces, so their text is not cut.
        """
        content, edges = string_buffers(records)
        space, cuts = re.compile(b" "), [0]
        while not self.definition and (found := space.search(content.data, cuts[-1] + _PIECE_BYTES)):
            cuts.append(found.start())
        for start, stop in itertools.pairwise([*cuts, len(content)]):
            yield self(from_buffers(content, edges.clip(start, stop)))

    def joined(self, words: list[str]) -> str:
        """Join tokens back into text."""
        return subwords.joined(words, self.definition) if self.definition else " ".join(words)

    def _fold(self, text: pa.Array) -> pa.Array:
        if self.lowercase:  # Arrow does not know that sigma has another form at a word's end.
            text = pc.utf8_lower(replace_matches(text, r"(\pL\pM*)Σ(\PL|$)", r"\1ς\2"))
        if self.fold_digits:
            text = replace_matches(text, r"\p{Nd}", "0")
        return text
