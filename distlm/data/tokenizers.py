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
from tokenizers import AddedToken
from tokenizers import Tokenizer as SubwordTokenizer
from tokenizers.models import WordPiece

from distlm.config.schema import TokenizerConfig
from distlm.data.tokens import (
    DOCUMENT_MARK,
    MARKS,
    Tokens,
    as_records,
    batch_ranges,
    from_buffers,
    string_buffers,
)
from distlm.data.words import (
    all_closed_up,
    closed_up,
    replace_matches,
    split_at_whitespace,
    split_into_words,
    words_in,
)
from distlm.errors import DamagedError, UserError
from distlm.store.folder import Folder

ARPA = "arpa"
"""A model from an ARPA file has this tokenizer, which splits at ASCII white space alone, as KenLM does."""

RULES = 2

_PIECE_BYTES = 3 * 2**19  # This exceeds a reader's batch, unless a record is very long.
_DIGIT, _NOT_PLAIN = re.compile(r"\d"), re.compile("[Σİ<]")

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
    rules: int = field(default=1, compare=False)
    """A stored tokenizer keeps the rules that it was made with. Each later set mends rare cases."""

    @classmethod
    def configured(cls, config: TokenizerConfig) -> "Tokenizer":
        definition = _fetch(config.path) if config.path else ""
        return cls(config.name, config.lowercase, config.fold_digits, definition, RULES)

    @classmethod
    def load(cls, folder: Folder, description: dict[str, Any]) -> "Tokenizer":
        is_stored = "sha256" in description and folder.is_file(_FILE)
        definition = folder.get(_FILE).decode(errors="replace") if is_stored else ""
        folds, rules = (description["lowercase"], description["fold_digits"]), description.get("rules", 1)
        found = cls(description["name"], *folds, definition, min(rules, RULES))
        if found.description != description:
            raise DamagedError(f"{folder / _FILE} is missing or damaged; restore it from a copy")
        return found

    @cached_property
    def description(self) -> dict[str, Any]:
        """Return the tokenizer's entry in a manifest."""
        stored = {"sha256": hashlib.sha256(self.definition.encode()).hexdigest()} if self.definition else {}
        folds = {"lowercase": self.lowercase, "fold_digits": self.fold_digits}
        return {"name": self.name, **folds, **stored, **({"rules": self.rules} if self.rules > 1 else {})}

    @property
    def closes_rows(self) -> bool:
        return self.name == "words" and self.rules > 1

    @property
    def folds(self) -> str:
        """Name what the tokenizer drops from a text, and its model therefore never has to predict."""
        return " and ".join(itertools.compress(("case", "digits"), (self.lowercase, self.fold_digits)))

    @cached_property
    def _library(self) -> tuple[SubwordTokenizer, pa.Array]:
        return _loaded(self.definition, self.rules)

    def files(self) -> dict[str, bytes]:
        return {_FILE: self.definition.encode()} if self.definition else {}

    def own_words(self) -> pa.Array:
        """Return every token that this tokenizer can produce, or none if they are not a fixed set."""
        return self._library[1] if self.definition else as_records([])

    def __call__(self, records: pa.Array) -> Tokens:
        if self.definition:
            return _split_into_subwords(self._fold(records), *self._library)
        if self.name == "words":
            records = all_closed_up(records) if self.closes_rows else records
            return split_into_words(records, self._fold, self.rules)
        return split_at_whitespace(records, self._fold, only_ascii=self.name == ARPA)

    def split(self, text: str) -> list[str]:
        """Return one text's tokens. A call to Arrow takes a millisecond, so plain text stays in Python."""
        # Python and Arrow lower those two letters differently, and marks need `_fold`.
        if not text.isprintable() or _NOT_PLAIN.search(text):
            tokens = self(as_records([text]))
            return list(tokens.words.take(tokens.indices).to_pylist())
        if self.definition:
            tokenizer, words = self._library
            return [words[at].as_py() for at in _encoded(tokenizer, [self._fold_chunk(text).strip()])[0]]
        chunks = (closed_up(text) if self.closes_rows else text).split()
        if self.name == "words":
            return [word for chunk in chunks for word in words_in(chunk, self._fold_chunk, self.rules)]
        return list(map(self._fold_chunk, chunks))

    def split_word(self, word: str) -> list[str]:
        """Return the tokens of a word in mid-text. Subwords depend on whether a space comes before it."""
        return self.split(f"a {word}")[len(self.split("a")) :] if self.definition else self.split(word)

    def shown(self, token: str) -> str:
        """Spell a token for a reader. A subword that continues a word has `##` before it."""
        if not self.definition or isinstance(self._library[0].model, WordPiece):
            return token
        text = self.joined([*self.split("a"), token])[1:]
        if token in MARKS or not text.strip() or "\ufffd" in text:
            return token
        return text[1:] if text[0] == " " else f"##{text}"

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
        decoder = self._library[0].decoder if self.definition else None
        return str(decoder.decode(words)) if decoder and words else " ".join(words)

    def _fold(self, text: pa.Array) -> pa.Array:
        if self.rules > 1:  # In an ARPA file, too, both spellings are the unknown word.
            text = pc.replace_substring(text, "<UNK>", "<unk>")
            text = text if self.definition else pc.replace_substring_regex(text, DOCUMENT_MARK, " </s> ")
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
        if is_file and place.name.endswith((".model", ".spm")):
            raise UserError(
                f"tokenizer.path={place} seems to be SentencePiece's own file; give the {_FILE} that "
                "transformers' `save_pretrained` makes of it, or split the text with `spm_encode` "
                "and set tokenizer=whitespace"
            ) from error
        what = f"is not a {_FILE}" if is_file else "is neither a file nor a model that the hub gives"
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"tokenizer.path={place} {what} ({reason}); check the name") from error
    found.no_truncation()
    found.no_padding()
    if getattr(found.model, "dropout", None):
        found.model.dropout = None
    return str(found.to_str())


@lru_cache(maxsize=1)
def _loaded(definition: str, rules: int) -> tuple[SubwordTokenizer, pa.Array]:
    """Return the library's tokenizer, and its tokens in order of id, with `<unk>` for its unknown one."""
    model = (parts := json.loads(definition))["model"]
    if rules > 1 and model.get("type") == "BPE" and not model.get("unk_token"):  # It would drop strange text.
        model["unk_token"] = "<unk>"
        model["vocab"].setdefault("<unk>", max(model["vocab"].values(), default=-1) + 1)
    tokenizer = SubwordTokenizer.from_str(json.dumps(parts))
    if rules > 1:
        tokenizer.add_special_tokens([AddedToken(mark, lstrip=True, normalized=False) for mark in MARKS])
    ids = tokenizer.get_vocab()
    unknown = ids.get(model.get("unk_token"), model.get("unk_id"))
    words = ["<unk>"] * (max(ids.values(), default=0) + 1)
    for word, index in ids.items():
        if index != unknown:
            words[index] = word
    return tokenizer, pa.array(words, pa.large_string())


def _split_into_subwords(records: pa.Array, tokenizer: SubwordTokenizer, words: pa.Array) -> Tokens:
    records = pc.replace_substring_regex(pc.utf8_trim_whitespace(records), r"\r\n?", "\n")
    ranges = batch_ranges(pc.binary_length(records).to_numpy() + 1, _BATCH_BYTES)
    batches = (_encoded(tokenizer, records[start:stop].to_pylist()) for start, stop in ranges)
    ids = pa.concat_arrays([pa.array(batch, pa.list_(pa.int32())) for batch in batches])
    return Tokens(words, ids.values.to_numpy(), np.diff(ids.offsets.to_numpy()))


def _encoded(tokenizer: SubwordTokenizer, texts: list[str]) -> list[list[int]]:
    try:
        return [record.ids for record in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    except Exception as error:
        raise UserError(f"the tokenizer fails on this text ({error}); mend its {_FILE}") from error
