"""Turn a stream of token ids into contexts and targets."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distlm.config.schema import ModelConfig
from distlm.data.vocabulary import END

CHUNK_EXAMPLES = 2**14
NO_TEXT = -1
"""This pads a stream of tokens before its start."""


class Reach(NamedTuple):
    """A reach says how much of the earlier text a model reads."""

    order: int
    crosses: bool = False
    """Whether a context goes on into earlier records. A start mark then stands between them."""
    memory: int = 0
    """A cache looks back over this many tokens."""

    @property
    def history(self) -> int:
        return self.order - 1 + self.memory


def reach_of(model: ModelConfig) -> Reach:
    return Reach(model.order, model.cross_records)


class Examples(NamedTuple):
    contexts: np.ndarray
    """The shape is (examples, order - 1), nearest word first. The id V, the start mark, is padding."""
    targets: np.ndarray

    @property
    def size(self) -> int:
        return len(self.targets)

    @property
    def is_one_context(self) -> bool:
        """Say whether one context has been broadcast to several targets."""
        return len(self.targets) > 1 and self.contexts.strides[0] == 0

    def take(self, rows: range) -> "Examples":
        return Examples(self.contexts[rows.start : rows.stop], self.targets[rows.start : rows.stop])

    def of_order(self, order: int, keeps_text: bool = False) -> "Examples":
        return Examples(self.contexts[:, : order - 1], self.targets)

    def with_every_target(self, row: int, vocab_size: int) -> "Examples":
        """Pair one example's context with every word."""
        contexts = np.broadcast_to(self.contexts[row], (vocab_size, self.contexts.shape[1]))
        return Examples(contexts, np.arange(vocab_size))

    def within_records(self, start_mark: int) -> "Examples":
        """Cut each context at the start of its record."""
        contexts = self.contexts[:1] if self.is_one_context else self.contexts
        cut = np.where(np.logical_or.accumulate(contexts == start_mark, axis=1), start_mark, contexts)
        return Examples(
            np.broadcast_to(cut, self.contexts.shape) if self.is_one_context else cut, self.targets
        )

    def in_chunks(self) -> Iterator["Examples"]:
        return (self.take(range(at, at + CHUNK_EXAMPLES)) for at in range(0, self.size, CHUNK_EXAMPLES))


class Passage(Examples):
    """These examples also know the text that they came from, for a cache to look back through."""

    tokens: np.ndarray
    positions: np.ndarray
    crosses: bool

    @classmethod
    def of(cls, examples: Examples, tokens: np.ndarray, positions: np.ndarray, crosses: bool) -> "Passage":
        passage = cls(*examples)
        passage.tokens, passage.positions, passage.crosses = tokens, positions, crosses
        return passage

    def of_order(self, order: int, keeps_text: bool = False) -> Examples:
        shorter = super().of_order(order)
        return Passage.of(shorter, self.tokens, self.positions, self.crosses) if keeps_text else shorter

    def with_every_target(self, row: int, vocab_size: int) -> "Passage":
        positions = np.full(vocab_size, self.positions[row])
        return Passage.of(super().with_every_target(row, vocab_size), self.tokens, positions, self.crosses)

    def take(self, rows: range) -> "Passage":
        positions = self.positions[rows.start : rows.stop]
        return Passage.of(super().take(rows), self.tokens, positions, self.crosses)


def examples_at(tokens: np.ndarray, positions: np.ndarray, vocab_size: int, reach: Reach) -> Examples:
    """Return the examples that predict `tokens[positions]`. Each needs `order - 1` tokens before it."""
    length, contexts = reach.order - 1, np.empty((len(positions), reach.order - 1), np.int64)
    if len(positions):
        words = sliding_window_view(tokens, length)[positions - length, ::-1]
        is_hidden = words <= END if reach.crosses else np.logical_or.accumulate(words <= END, axis=1)
        contexts[...] = np.where(is_hidden, vocab_size, words)
    examples = Examples(contexts, tokens[positions].astype(np.int64))
    return Passage.of(examples, tokens, positions, reach.crosses) if reach.memory else examples


def chunks_of_records(
    ids: np.ndarray,
    vocab_size: int,
    reach: Reach,
    size: int = CHUNK_EXAMPLES,
    before: np.ndarray | None = None,
) -> Iterator[Examples]:
    """Yield the examples of `ids`, `size` at a time. `ids` holds whole records with their end marks."""
    tokens = np.concatenate(
        [np.full(reach.order - 1, NO_TEXT, ids.dtype), *([] if before is None else [before]), ids]
    )
    for start in range(len(tokens) - len(ids), len(tokens), size):
        yield examples_at(tokens, np.arange(start, min(start + size, len(tokens))), vocab_size, reach)


def concatenate(parts: list[Examples]) -> Examples:
    if len(parts) == 1:
        return Examples(*parts[0])
    return Examples(*(np.concatenate(column) for column in zip(*parts, strict=True)))
