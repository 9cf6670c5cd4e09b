"""Find the neighbours among a network's word vectors, and write the vectors in word2vec's formats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from distlm.data.vocabulary import SPECIAL_WORDS, Vocabulary
from distlm.model.features.given import escaped

if TYPE_CHECKING:
    from distlm.model.inference import NeuralModel

_CHUNK_WORDS = 4096


@dataclass
class WordVectors:
    """`values` has a row for each word id. The ids of `new_words` follow those of the vocabulary."""

    vocabulary: Vocabulary
    values: np.ndarray
    new_words: Sequence[str] = ()

    @classmethod
    def of(cls, network: "NeuralModel", side: str) -> Self:
        read_vectors = {"input": network.input_vectors, "output": network.output_vectors}[side]
        return cls(network.vocabulary, read_vectors())

    @cached_property
    def directions(self) -> np.ndarray:
        return self.values / np.maximum(np.linalg.norm(self.values, axis=1, keepdims=True), 1e-30)

    def word(self, index: int) -> str:
        size = len(self.vocabulary)
        token = self.vocabulary.words[index].as_py() if index < size else self.new_words[index - size]
        return self.vocabulary.tokenizer.shown(token)

    def by_word(self, ranked: list[tuple[int, float]]) -> dict[str, float]:
        return {self.word(index): value for index, value in ranked}

    def nearest(self, index: int, count: int, among: int | None = None) -> list[tuple[int, float]]:
        """Return the nearest other words and their cosines, out of the `among` commonest."""
        candidates = self.commonest(among)
        candidates = candidates[candidates != index]
        return _best(candidates, self.directions[candidates] @ self.directions[index], count)

    def highest(self, feature: int, count: int, among: int | None = None) -> list[tuple[int, float]]:
        """Return the words with the highest values of one feature, and those values."""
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
            lines = []
            for word, row in zip(words, self.values[start : start + _CHUNK_WORDS], strict=True):
                vector = row.astype("<f4").tobytes() if binary else numbers % tuple(row.tolist())
                lines.append(b"%s %s\n" % (escaped(word).encode(), vector))
            yield b"".join(lines)


def _best(words: np.ndarray, values: np.ndarray, count: int) -> list[tuple[int, float]]:
    return [(int(words[at]), float(values[at])) for at in np.argsort(-values, kind="stable")[:count]]
