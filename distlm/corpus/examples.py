"""Turn a stream of token ids into contexts and targets."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distlm.corpus.vocabulary import END

CHUNK_EXAMPLES = 2**14


class Examples(NamedTuple):
    contexts: np.ndarray
    """The shape is (examples, order - 1), nearest word first. The id V, the start mark, is padding."""
    targets: np.ndarray

    @property
    def size(self) -> int:
        return len(self.targets)

    def take(self, rows: range) -> "Examples":
        return Examples(self.contexts[rows.start : rows.stop], self.targets[rows.start : rows.stop])

    def of_order(self, order: int) -> "Examples":
        return Examples(self.contexts[:, : order - 1], self.targets)

    def in_chunks(self) -> Iterator["Examples"]:
        return (self.take(range(at, at + CHUNK_EXAMPLES)) for at in range(0, self.size, CHUNK_EXAMPLES))


def examples_at(tokens: np.ndarray, positions: np.ndarray, order: int, vocab_size: int) -> Examples:
    """Return the examples that predict `tokens[positions]`. Each needs `order - 1` tokens before it."""
    contexts = np.empty((len(positions), order - 1), np.int64)
    before_start = np.zeros(len(positions), bool)
    for back in range(1, order):
        words = tokens[positions - back]
        before_start |= words == END
        contexts[:, back - 1] = np.where(before_start, vocab_size, words)
    return Examples(contexts, tokens[positions].astype(np.int64))


def chunks_of_records(
    ids: np.ndarray, order: int, vocab_size: int, size: int = CHUNK_EXAMPLES
) -> Iterator[Examples]:
    """Yield the examples of `ids`, `size` at a time. `ids` holds whole records with their end marks."""
    tokens = np.concatenate([np.full(order - 1, END, ids.dtype), ids])
    for start in range(order - 1, len(tokens), size):
        yield examples_at(tokens, np.arange(start, min(start + size, len(tokens))), order, vocab_size)


def concatenate(parts: list[Examples]) -> Examples:
    return Examples(*(np.concatenate(column) for column in zip(*parts, strict=True)))
