"""Split text into tokens. Prepared data and models carry their tokenizer, so new text is split alike.

The rules of `words` and `whitespace` are in `distlm.data.words`. Hugging Face's library serves `hf`.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer as SubwordTokenizer

from distlm.config.schema import TokenizerConfig
from distlm.data.tokens import Tokens, as_records, batch_ranges, from_buffers, string_buffers
from distlm.data.words import replace_matches, split_at_whitespace, split_into_words, words_in
from distlm.errors import DamagedError, UserError
from distlm.store.folder import Folder

ARPA = "arpa"
"""A model from an ARPA file has this tokenizer, which splits at ASCII white space alone, as KenLM does."""

_PIECE_BYTES = 3 * 2**19  # This exceeds a reader's batch, unless a record is very long.
_DIGIT = re.compile(r"\d")

_FILE = "tokenizer.json"
_BATCH_BYTES = 2**18  # The library needs about 50 times the text's size in memory.
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(?<!\.json)")


@dataclass(frozen=True)
class Tokenizer:
    name: str = "words"
    lowercase: bool = False
    fold_digits: bool = False
    definition: str = field(default="", repr=False)
    """This is the JSON that defines an `hf` tokenizer. It is empty for the others."""

    @classmethod
    def configured(cls, config: TokenizerConfig) -> "Tokenizer":
        definition = _fetch(config.path) if config.path else ""
        return cls(config.name, config.lowercase, config.fold_digits, definition)

    @classmethod
    def load(cls, folder: Folder, description: dict[str, Any]) -> "Tokenizer":
        is_stored = "sha256" in description and folder.is_file(_FILE)
        definition = folder.get(_FILE).decode(errors="replace") if is_stored else ""
        found = cls(description["name"], description["lowercase"], description["fold_digits"], definition)
        if found.description != description:
            raise DamagedError(f"{folder / _FILE} is missing or damaged; restore it from a copy")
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
        return {_FILE: self.definition.encode()} if self.definition else {}

    def own_words(self) -> pa.Array:
        """Return every token that this tokenizer can produce, or none if they are not a fixed set."""
        return _loaded(self.definition)[1] if self.definition else as_records([])

    def __call__(self, records: pa.Array) -> Tokens:
        if self.definition:
            return _split_into_subwords(self._fold(records), self.definition)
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
        decoder = _loaded(self.definition)[0].decoder if self.definition else None
        return str(decoder.decode(words)) if decoder and words else " ".join(words)

    def _fold(self, text: pa.Array) -> pa.Array:
        if self.lowercase:  # Arrow does not know that sigma has another form at a word's end.
            text = pc.utf8_lower(replace_matches(text, r"(\pL\pM*)Σ(\PL|$)", r"\1ς\2"))
        if self.fold_digits:
            text = replace_matches(text, r"\p{Nd}", "0")
        return text


def _fetch(path: str) -> str:
    """Fetch a definition from a file, a folder or the hub. Turn off truncation, padding and dropout."""
    place = Folder(path) / _FILE if Folder(path).is_folder() else Folder(path)
    if not (is_file := place.is_file()) and not _HUB_NAME.fullmatch(path):
        raise UserError(f"{place} does not exist; set tokenizer.path to a {_FILE} or a hub name")
    try:
        if is_file:
            found = SubwordTokenizer.from_str(place.get("").decode("utf-8-sig"))
        else:
            found = SubwordTokenizer.from_pretrained(path)
    except Exception as error:  # The library raises no narrower class.
        what = f"is not a {_FILE}" if is_file else "is neither a file nor a model that the hub gives"
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"tokenizer.path={place} {what} ({reason}); check the name") from error
    found.no_truncation()
    found.no_padding()
    if getattr(found.model, "dropout", None):
        found.model.dropout = None
    return str(found.to_str())


@lru_cache(maxsize=1)
def _loaded(definition: str) -> tuple[SubwordTokenizer, pa.Array]:
    """Return the library's tokenizer, and its tokens in order of id, with `<unk>` for its unknown one."""
    tokenizer, model = SubwordTokenizer.from_str(definition), json.loads(definition)["model"]
    ids = tokenizer.get_vocab()
    unknown = ids.get(model.get("unk_token"), model.get("unk_id"))
    words = ["<unk>"] * (max(ids.values(), default=0) + 1)
    for word, index in ids.items():
        if index != unknown:
            words[index] = word
    return tokenizer, pa.array(words, pa.large_string())


def _split_into_subwords(records: pa.Array, definition: str) -> Tokens:
    tokenizer, words = _loaded(definition)
    records = pc.replace_substring_regex(pc.utf8_trim_whitespace(records), r"\r\n?", "\n")
    batches = []
    for start, stop in batch_ranges(pc.binary_length(records).to_numpy() + 1, _BATCH_BYTES):
        try:
            encoded = tokenizer.encode_batch_fast(records[start:stop].to_pylist(), add_special_tokens=False)
        except Exception as error:
            raise UserError(f"the tokenizer fails on this text ({error}); mend its {_FILE}") from error
        batches.append(pa.array([record.ids for record in encoded], pa.list_(pa.int32())))
    ids = pa.concat_arrays(batches)
    return Tokens(words, ids.values.to_numpy(), np.diff(ids.offsets.to_numpy()))
