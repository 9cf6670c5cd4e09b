"""A trie holds n-grams as sorted arrays, and is searched from an n-gram's last word backwards.

Level k holds the n-grams with k words of context, and a node is an index into its level. Level 0 has every
word at its id, and then the start mark, whose id is V. Above that, an n-gram's parent is the same n-gram
without its earliest word. A level is sorted by parent, and then by that word.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Self

import numpy as np

from distlm.data.dataset import Dataset
from distlm.kernels.tries import find_children

Arrays = Mapping[str, np.ndarray]

_BLOCKS_TOGETHER = 256


@dataclass
class Trie:
    words: list[np.ndarray]
    """These are the nodes' earliest words, as int32."""
    firsts: list[np.ndarray]
    """Node i's children are those from firsts[i] up to firsts[i + 1]. The last level has none."""

    @classmethod
    def of_keys(cls, keys: Sequence[np.ndarray]) -> Self:
        """Build a trie from each level's ascending values of parent * (V + 1) + earliest word."""
        base = len(keys[0])
        firsts = [above.searchsorted(np.arange(len(below) + 1) * base) for below, above in pairwise(keys)]
        return cls([(each % base).astype(np.int32) for each in keys], firsts)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        if "keys.0" in arrays:  # Format 1 stores these.
            return cls.of_keys(levels_of(arrays, "keys"))
        return cls(levels_of(arrays, "words"), levels_of(arrays, "firsts"))

    def arrays(self) -> dict[str, np.ndarray]:
        return flatten_levels(words=self.words, firsts=self.firsts)

    @property
    def order(self) -> int:
        return len(self.words)

    @property
    def vocab_size(self) -> int:
        return len(self.words[0]) - 1

    def parents(self, level: int, nodes: np.ndarray | None = None) -> np.ndarray:
        """Return the parents of some nodes, or of the whole level. Those of level 0 are all 0."""
        firsts = self.firsts[level - 1] if level else np.array([0, self.vocab_size + 1])
        if nodes is None:
            return np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
        return firsts.searchsorted(nodes, "right") - 1

    def find(self, level: int, parents: np.ndarray, words: np.ndarray) -> np.ndarray:
        """Return the nodes that extend `parents` with the earlier `words`, or -1 where there is none."""
        found = np.full(len(parents), -1)
        if len(self.words[level]):
            wanted = (np.asarray(each, np.int64) for each in (parents, words))
            find_children(found, *wanted, self.firsts[level - 1], self.words[level])
        return found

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
        found = np.zeros(len(self.words[0]), np.int64)
        yield found
        for level, words in enumerate(self.words[1:], 1):
            found = words if level == 1 else self.find(level - 1, found[self.parents(level)], words)
            yield found


def flatten_levels(**levels: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Flatten lists of arrays by level into the names under which they are stored."""
    return {f"{name}.{level}": array for name, arrays in levels.items() for level, array in enumerate(arrays)}


def levels_of(arrays: Arrays, name: str) -> list[np.ndarray]:
    return [arrays[f"{name}.{level}"] for level in range(sum(key.startswith(f"{name}.") for key in arrays))]


def count_bigrams(data: Dataset) -> tuple[Trie, list[np.ndarray]]:
    """Return the training split's trie of two levels, and the counts of its nodes.

    This works in one process, whose memory follows the number of distinct pairs.
    """
    base, blocks = data.vocab_size + 1, iter(data.split("train", 2))
    keys, counts = np.empty((2, 0), np.int64)
    while pairs := [
        targets * base + contexts[:, 0] for contexts, targets in islice(blocks, _BLOCKS_TOGETHER)
    ]:
        new_keys, new_counts = np.unique(np.concatenate(pairs), return_counts=True)
        keys, which = np.unique(np.append(keys, new_keys), return_inverse=True)
        counts = np.bincount(which, np.append(counts, new_counts)).astype(np.int64)
    word_counts = np.bincount(keys // base, counts, base).astype(np.int64)
    return Trie.of_keys([np.arange(base), keys]), [word_counts, counts]
