"""A network's word vectors: which are near one another, and word2vec's files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from distlm.corpus.vocabulary import SPECIAL_WORDS, Vocabulary
from distlm.network.features.given import escaped

if TYPE_CHECKING:
    from distlm.network.inference import NeuralModel

_CHUNK_WORDS = 4096


@dataclass
class WordVectors:
    vocabulary: Vocabulary
    values: np.ndarray
    """(words, width), by id."""
    new_words: Sequence[str] = ()
    """Whose ids follow the vocabulary's."""

    @classmethod
    def of(cls, network: "NeuralModel", side: str) -> Self:
        return cls(
            network.vocabulary, {"input": network.input_vectors, "output": network.output_vectors}[side]()
        )

    @cached_property
    def directions(self) -> np.ndarray:
        return self.values / np.maximum(np.linalg.norm(self.values, axis=1, keepdims=True), 1e-30)

    def word(self, index: int) -> str:
        size = len(self.vocabulary)
        return str(self.vocabulary.words[index].as_py()) if index < size else self.new_words[index - size]

    def nearest(self, index: int, count: int, among: int | None = None) -> list[tuple[int, float]]:
        """Other words and their cosines, from the nearest, out of the `among` commonest."""
        candidates = self.commonest(among)
        candidates = candidates[candidates != index]
        return _best(candidates, self.directions[candidates] @ self.directions[index], count)

    def highest(self, feature: int, count: int, among: int | None = None) -> list[tuple[int, float]]:
        """Words and their values of one feature."""
        return _best(self.commonest(among), self.values[self.commonest(among), feature], count)

    def commonest(self, count: int | None) -> np.ndarray:
        first = len(SPECIAL_WORDS)
        return first + np.argsort(-self.vocabulary.counts[first:], kind="stable")[:count]

    def as_word2vec(self, binary: bool) -> Iterator[bytes]:
        size, width = self.values.shape
        numbers = " ".join(["%.9g"] * width).encode()
        yield f"{size} {width}\n".encode()
        for start in range(0, size, _CHUNK_WORDS):
            words = self.vocabulary.words[start : start + _CHUNK_WORDS].to_pylist()
            yield b"".join(
                b"%s %s\n"
                % (
                    escaped(word).encode(),
                    row.astype("<f4").tobytes() if binary else numbers % tuple(row.tolist()),
                )
                for word, row in zip(words, self.values[start : start + _CHUNK_WORDS], strict=True)
            )


def _best(words: np.ndarray, values: np.ndarray, count: int) -> list[tuple[int, float]]:
    return [(int(words[at]), float(values[at])) for at in np.argsort(-values, kind="stable")[:count]]
