"""The tokenizer that prepared data and models carry."""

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
from distlm.corpus import subwords
from distlm.corpus.patterns import replaced
from distlm.corpus.tokens import Tokens, from_spelling, spelling
from distlm.corpus.words import at_white_space, into_words
from distlm.errors import DamagedError
from distlm.store.folder import Folder

_PIECE_BYTES = 3 * 2**19  # more than a reader gives at once, unless a record is very long


@dataclass(frozen=True)
class Tokenizer:
    name: str = "words"
    lowercase: bool = False
    fold_digits: bool = False
    definition: str = field(default="", repr=False)
    """Of an `hf` tokenizer."""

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
        """For a manifest."""
        stored = {"sha256": hashlib.sha256(self.definition.encode()).hexdigest()} if self.definition else {}
        return {"name": self.name, "lowercase": self.lowercase, "fold_digits": self.fold_digits, **stored}

    def files(self) -> dict[str, bytes]:
        return {subwords.FILE: self.definition.encode()} if self.definition else {}

    def own_words(self) -> pa.Array:
        """All that it can give, if they are a fixed set."""
        return subwords.words_of(self.definition) if self.definition else pa.array([], pa.large_string())

    def __call__(self, records: pa.Array) -> Tokens:
        if self.definition:
            return subwords.into_subwords(self._fold(records), self.definition)
        return {"words": into_words, "whitespace": at_white_space}[self.name](records, self._fold)

    def in_pieces(self, records: pa.Array) -> Iterator[Tokens]:
        """Tokenising takes many times the text's size, so long text is cut at spaces.

        Each piece has a length for every record. Subwords may depend on the spaces, and are not cut.
        """
        content, edges = spelling(records)
        space, cuts = re.compile(b" "), [0]
        while not self.definition and (found := space.search(content.data, cuts[-1] + _PIECE_BYTES)):
            cuts.append(found.start())
        for start, stop in itertools.pairwise([*cuts, len(content)]):
            yield self(from_spelling(content, edges.clip(start, stop)))

    def joined(self, words: list[str]) -> str:
        """Tokens as text."""
        return subwords.joined(words, self.definition) if self.definition else " ".join(words)

    def _fold(self, text: pa.Array) -> pa.Array:
        if self.lowercase:  # Arrow does not know that a sigma has another form at a word's end
            text = pc.utf8_lower(replaced(text, r"(\pL\pM*)Σ(\PL|$)", r"\1ς\2"))
        if self.fold_digits:
            text = replaced(text, r"\p{Nd}", "0")
        return text
