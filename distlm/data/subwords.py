"""Implement `tokenizer=hf` with Hugging Face's `tokenizers` library."""

import itertools
import json
import re
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from distlm.data.tokens import Tokens
from distlm.errors import UserError
from distlm.store.folder import Folder

FILE = "tokenizer.json"
_BATCH_BYTES = 2**18  # The library needs about 50 times the text's size in memory.
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(?<!\.json)")


def fetch(path: str) -> str:
    """Fetch a definition from a file, a folder or the hub. Turn off truncation, padding and dropout."""
    place = Folder(path) / FILE if Folder(path).is_folder() else Folder(path)
    if not (is_file := place.is_file()) and not _HUB_NAME.fullmatch(path):
        raise UserError(f"{place} does not exist; set tokenizer.path to a {FILE} or a hub name")
    try:
        if is_file:
            found = Tokenizer.from_str(place.get("").decode("utf-8-sig"))
        else:
            found = Tokenizer.from_pretrained(path)
    except Exception as error:  # The library raises no narrower class.
        what = f"is not a {FILE}" if is_file else "is neither a file nor a model that the hub gives"
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"tokenizer.path={place} {what} ({reason}); check the name") from error
    found.no_truncation()
    found.no_padding()
    if getattr(found.model, "dropout", None):
        found.model.dropout = None
    return str(found.to_str())


@lru_cache(maxsize=1)
def _loaded(definition: str) -> tuple[Tokenizer, pa.Array]:
    tokenizer, model = Tokenizer.from_str(definition), json.loads(definition)["model"]
    ids = tokenizer.get_vocab()
    unknown = ids.get(model.get("unk_token"), model.get("unk_id"))
    words = ["<unk>"] * (max(ids.values(), default=0) + 1)
    for word, index in ids.items():
        if index != unknown:
            words[index] = word
    return tokenizer, pa.array(words, pa.large_string())


def words_of(definition: str) -> pa.Array:
    """Return the tokens in the order of the library's ids, with `<unk>` for its unknown token."""
    return _loaded(definition)[1]


def joined(words: list[str], definition: str) -> str:
    decoder = _loaded(definition)[0].decoder
    return str(decoder.decode(words)) if decoder and words else " ".join(words)


def split_into_subwords(records: pa.Array, definition: str) -> Tokens:
    tokenizer, words = _loaded(definition)
    records = pc.replace_substring_regex(pc.utf8_trim_whitespace(records), r"\r\n?", "\n")
    batch_of = np.cumsum(pc.binary_length(records).to_numpy() + 1) // _BATCH_BYTES
    edges = [0, *(np.flatnonzero(np.diff(batch_of)) + 1), len(records)]
    batches = []
    for start, stop in itertools.pairwise(edges):
        try:
            encoded = tokenizer.encode_batch_fast(records[start:stop].to_pylist(), add_special_tokens=False)
        except Exception as error:
            raise UserError(f"the tokenizer fails on this text ({error}); mend its {FILE}") from error
        batches.append(pa.array([each.ids for each in encoded], pa.list_(pa.int32())))
    ids = pa.concat_arrays(batches)
    return Tokens(words, ids.values.to_numpy(), np.diff(ids.offsets.to_numpy()))
