"""A trie holds n-grams as sorted arrays, and is searched from an n-gram's last word backwards.

Level k holds the n-grams with k words of context, and a node is an index into its level. Level 0 has every
word at its id, and then the start mark, whose id is V. Above that, an n-gram's key combines its earliest word
with its parent, which is the same n-gram without that word.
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
    """Each level's keys are parent * (V + 1) + earliest word, as ascending int64."""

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
        """Return the nodes that extend `parents` with the earlier `words`, or -1 where there is none."""
        keys, wanted = self.keys[level], self.key(parents, words)
        if not len(keys):
            return np.full(len(wanted), -1)
        batches = np.split(wanted, range(_SEARCHED_TOGETHER, len(wanted), _SEARCHED_TOGETHER))
        return np.concatenate([_search(keys, batch) for batch in batches])

    def walk(self, columns: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each level, the rows that reach it and their nodes. Last words are in column 0."""
        for level, words in enumerate(columns[: self.order]):
            if level == 0:
                rows, nodes = np.arange(len(words)), words
            else:
                nodes = self.find(level, nodes, words[rows])
                rows, nodes = rows[nodes >= 0], nodes[nodes >= 0]
            yield rows, nodes

    def contexts(self) -> Iterator[np.ndarray]:
        """Yield, for each level, the node of each n-gram without its last word, or -1 if it has none."""
        found = np.zeros(len(self.keys[0]), np.int64)
        yield found
        for level in range(1, self.order):
            words = self.earliest(level)
            found = words if level == 1 else self.find(level - 1, found[self.parents(level)], words)
            yield found


def _search(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the index of each wanted key, or -1, by running all the binary searches in step.

    `searchsorted` waits for each cache miss in turn, and takes three to five times as long.
    """
    places, span = np.zeros(len(wanted), np.int64), len(keys)
    while half := span // 2:
        places += half * (keys[half:].take(places, mode="clip") <= wanted)
        span -= half
    return np.where(keys[places] == wanted, places, -1)


def flatten_levels(**levels: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Flatten lists of arrays by level into the names under which they are stored."""
    return {f"{name}.{level}": array for name, arrays in levels.items() for level, array in enumerate(arrays)}


def levels_of(arrays: Arrays, name: str) -> list[np.ndarray]:
    return [arrays[f"{name}.{level}"] for level in range(sum(key.startswith(f"{name}.") for key in arrays))]
