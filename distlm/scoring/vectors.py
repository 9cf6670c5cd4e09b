"""A network's word vectors: which are near one another, and word2vec's files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from distlm.corpus.tokens import as_records
from distlm.corpus.vocabulary import SPECIAL_WORDS, UNKNOWN, Vocabulary
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.scoring.neural import NeuralModel

_CHUNK_WORDS = 4096
_UNWRITABLE = re.compile(r"[\s\x00-\x1f\x7f]|\\(?=u[0-9a-f]{4})")


@dataclass
class WordVectors:
    vocabulary: Vocabulary
    values: np.ndarray
    """(V, width), by id."""

    @classmethod
    def of(cls, network: "NeuralModel", side: str) -> Self:
        return cls(
            network.vocabulary, {"input": network.input_vectors, "output": network.output_vectors}[side]()
        )

    @cached_property
    def directions(self) -> np.ndarray:
        return self.values / np.maximum(np.linalg.norm(self.values, axis=1, keepdims=True), 1e-30)

    def word(self, index: int) -> str:
        return str(self.vocabulary.words[index].as_py())

    def id_of(self, word: str) -> int:
        """As it is written, or as the tokenizer reads it."""
        ids = self.vocabulary.ids_and_lengths(as_records([word]))[0]
        if word in self.vocabulary.ids:
            return self.vocabulary.ids[word]
        if len(ids) != 1:
            raise UserError(f"{word!r} is {len(ids)} tokens to this model; give one")
        if ids[0] == UNKNOWN:
            raise UserError(f"{word!r} is not in the model's vocabulary; try a commoner word")
        return int(ids[0])

    def nearest(self, index: int, count: int, among: int | None = None) -> list[tuple[int, float]]:
        """Other words and their cosines, from the nearest, out of the `among` commonest."""
        candidates = self.commonest(among)
        candidates = candidates[candidates != index]
        cosines = self.directions[candidates] @ self.directions[index]
        return [
            (int(candidates[at]), float(cosines[at])) for at in np.argsort(-cosines, kind="stable")[:count]
        ]

    def commonest(self, count: int | None) -> np.ndarray:
        first = len(SPECIAL_WORDS)
        return first + np.argsort(-self.vocabulary.counts[first:], kind="stable")[:count]

    def as_word2vec(self, binary: bool) -> Iterator[bytes]:
        """Readers split at white space, so a word's own is escaped, as is what looks like an escape."""
        size, width = self.values.shape
        numbers = " ".join(["%.9g"] * width).encode()
        yield f"{size} {width}\n".encode()
        for start in range(0, size, _CHUNK_WORDS):
            words = self.vocabulary.words[start : start + _CHUNK_WORDS].to_pylist()
            yield b"".join(
                b"%s %s\n"
                % (
                    _UNWRITABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", word).encode(),
                    row.astype("<f4").tobytes() if binary else numbers % tuple(row.tolist()),
                )
                for word, row in zip(words, self.values[start : start + _CHUNK_WORDS], strict=True)
            )
