"""A set of n-grams as sorted arrays, searched from the last word back.

Level k holds the n-grams with k words of context, and a node is a place in its level. Level 0 has every
word at its id, and then the start mark, whose id is V. Above that, an n-gram's key is made of its parent,
which is the same n-gram without its earliest word, and of that word.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

Arrays = Mapping[str, np.ndarray]

_SEARCHED_TOGETHER = 2**14


@dataclass
class Trie:
    keys: list[np.ndarray]
    """By level: parent * (V + 1) + earliest word, as rising int64."""

    @classmethod
    def of_words(cls, vocab_size: int) -> Self:
        return cls([np.arange(vocab_size + 1)])

    @property
    def order(self) -> int:
        return len(self.keys)

    @property
    def vocab_size(self) -> int:
        return len(self.keys[0]) - 1

    def key(self, parents: np.ndarray, words: np.ndarray) -> np.ndarray:
        return parents.astype(np.int64, copy=False) * len(self.keys[0]) + words

    def parents(self, level: int, nodes: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        return self.keys[level][nodes] // len(self.keys[0])

    def earliest(self, level: int, nodes: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        return self.keys[level][nodes] % len(self.keys[0])

    def starts_a_record(self, level: int, nodes: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        return self.earliest(level, nodes) == self.vocab_size

    def find(self, level: int, parents: np.ndarray, words: np.ndarray) -> np.ndarray:
        """The nodes that put `words` before `parents`, with -1 where there is none."""
        keys, wanted = self.keys[level], self.key(parents, words)
        if not len(keys):
            return np.full(len(wanted), -1)
        batches = np.split(wanted, range(_SEARCHED_TOGETHER, len(wanted), _SEARCHED_TOGETHER))
        return np.concatenate([_search(keys, batch) for batch in batches])

    def walk(self, columns: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Given the words of some n-grams from the last back, a level at a time: those that reach the
        level, and their nodes in it."""
        for level, words in enumerate(columns[: self.order]):
            if level == 0:
                rows, nodes = np.arange(len(words)), words
            else:
                nodes = self.find(level, nodes, words[rows])
                rows, nodes = rows[nodes >= 0], nodes[nodes >= 0]
            yield rows, nodes

    def contexts(self) -> Iterator[np.ndarray]:
        """A level at a time: each n-gram without its last word, as a node of the level below, or -1."""
        found = np.zeros(len(self.keys[0]), np.int64)
        yield found
        for level in range(1, self.order):
            words = self.earliest(level)
            found = words if level == 1 else self.find(level - 1, found[self.parents(level)], words)
            yield found


def _search(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A binary search for all at once. `searchsorted` waits for each cache miss in turn, and takes three to
    five times as long."""
    places, span = np.zeros(len(wanted), np.int64), len(keys)
    while half := span // 2:
        places += half * (keys[half:].take(places, mode="clip") <= wanted)
        span -= half
    return np.where(keys[places] == wanted, places, -1)


def named(**levels: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Lists by level, as they are stored."""
    return {f"{name}.{level}": array for name, its in levels.items() for level, array in enumerate(its)}


def levels_of(arrays: Arrays, name: str) -> list[np.ndarray]:
    return [arrays[f"{name}.{level}"] for level in range(sum(key.startswith(f"{name}.") for key in arrays))]
