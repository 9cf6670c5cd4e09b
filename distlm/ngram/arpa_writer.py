"""Write a back-off model as an ARPA file."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distlm.data.readers.compression import compressor_for
from distlm.data.tokens import string_buffers
from distlm.errors import UserError
from distlm.ngram.backoff import Backoff
from distlm.ngram.model import NgramModel
from distlm.store.folder import Folder

_CHUNK_LINES = 2**18


def write_arpa(model: NgramModel, file: Folder) -> None:
    """Write the model to `file`, compressed if the suffix asks for that."""
    ngrams = model.ngrams
    if model.groups or not isinstance(ngrams, Backoff):
        raise UserError(
            f"an ARPA file cannot hold smoothing={model.smoothing}; use kneser_ney, katz or additive"
        )
    words = pa.concat_arrays([model.vocabulary.words, pa.array(["<s>"], model.vocabulary.words.type)])
    if len(spaced := words.filter(pc.match_substring_regex(words, r"[ \t\n\r\x00]|^$"))):
        raise UserError(f"an ARPA file cannot hold the word {spaced[0].as_py()!r}; use another tokenizer")
    file.put_chunks("", lambda: map(compressor_for(file.name), _chunks(ngrams, words)))


def _chunks(model: Backoff, words: pa.Array) -> Iterator[bytes]:
    sizes = list(map(len, model.logs))
    counts = "".join(f"ngram {order}={size}\n" for order, size in enumerate(sizes, 1))
    yield f"\\data\\\n{counts}".encode()
    for level, size in enumerate(sizes):
        yield f"\n\\{level + 1}-grams:\n".encode()
        for start in range(0, size, _CHUNK_LINES):
            yield _lines(model, words, level, np.arange(start, min(start + _CHUNK_LINES, size)))
    yield b"\n\\end\\\n"


def _lines(model: Backoff, words: pa.Array, level: int, nodes: np.ndarray) -> bytes:
    def number(nats: np.ndarray) -> pa.Array:
        return pa.array(nats[nodes] / np.float32(math.log(10)) + 0).cast(words.type)

    def joined(separator: str, *columns: pa.Array | pa.Scalar) -> pa.Array:
        return pc.binary_join_element_wise(*columns, pa.scalar(separator, words.type))

    ngram, suffixes = [], nodes
    for each in range(level, -1, -1):
        ngram.append(words.take(model.trie.words[each][suffixes]))
        suffixes = model.trie.parents(each, suffixes)
    weight = map(number, model.backoffs[level : level + 1])
    lines = joined("\t", number(np.minimum(model.logs[level], 0)), joined(" ", *ngram), *weight)
    return string_buffers(joined("\n", lines, pa.scalar("", words.type)))[0].tobytes()
