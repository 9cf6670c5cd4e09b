"""Count the n-grams of each partition into a trie of its own, and sum those that the partitions share.

Partitions share the n-grams whose context a boundary cuts through, which include every unigram. Those are
estimated in one place, from the counts of all partitions, and the first partition that has one stores it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distlm.ngram.estimation.plan import Batch, Plan, read_batch, read_joined, write_batches
from distlm.ngram.estimation.smoothing import Level, Smoothing, counts_of_counts, discounted_counts

INSIDE = -1


class Nodes(NamedTuple):
    """These are one level of a partition's trie. Its level 0 has only the words that occur there."""

    words: np.ndarray
    parents: np.ndarray
    counts: np.ndarray
    lasts: np.ndarray
    """These are the n-grams' last words, which ascend."""
    boundaries: np.ndarray
    """If a boundary cuts through an n-gram's context, this is its number, and otherwise `INSIDE`."""


def numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys in order, and each key's place among them.

    Where a key leaves room for its position in 63 bits, one plain sort does that three times as fast.
    """
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.unique(keys, return_inverse=True)
    packed, places = keys << bits | np.arange(len(keys)), np.empty(len(keys), np.int64)
    packed.sort()
    is_first = np.diff(ordered := packed >> bits, prepend=-1) != 0
    places[packed & (1 << bits) - 1] = np.cumsum(is_first) - 1
    return ordered[is_first], places


def count_partition(plan: Plan, partition: int) -> list[list[int]]:
    """Store a partition's trie and its boundaries' n-grams. Return the others' counts of counts, by level."""
    levels, shared, frequencies = list(_counted_levels(plan, partition)), list[Batch](), []
    write_batches(plan.file("counts", partition), (nodes._asdict() for nodes in levels))
    for nodes, above in zip(levels, [*levels[1:], None], strict=True):
        children = above.parents[above.boundaries == INSIDE] if above else np.empty(0, np.int32)
        preceded, is_cut = np.bincount(children, minlength=len(nodes.words)), nodes.boundaries != INSIDE
        counts = discounted_counts(plan.config, nodes.counts, preceded)
        frequencies.append(counts_of_counts(counts[~is_cut]).tolist())
        columns = {"boundaries": nodes.boundaries, "lasts": nodes.lasts, "counts": nodes.counts}
        shared.append({name: column[is_cut] for name, column in (columns | {"preceded": preceded}).items()})
    write_batches(plan.file("cut", partition), shared)
    return frequencies


def _counted_levels(plan: Plan, partition: int) -> Iterator[Nodes]:
    """Yield the levels of a partition's trie, with one sort for each."""
    files = [plan.file("windows", blocks.start) for blocks in plan.block_ranges()]
    start_mark = plan.vocab_size
    windows = read_joined(files, partition, ["ids"])["ids"].reshape(-1, plan.order)
    rows, nodes = np.arange(len(windows), dtype=np.int32), np.zeros(len(windows), np.int64)
    own = [number for number in (partition - 1, partition) if number in range(len(plan.boundaries))]
    for level in range(plan.order):
        earliest = windows[rows, level]
        keys, nodes = numbered(nodes * (start_mark + 1) + earliest)
        parents, words = (ids.astype(np.int32) for ids in np.divmod(keys, start_mark + 1))
        if level == 0:  # Every boundary cuts through the empty context.
            lasts, boundaries = words, np.zeros(len(words), np.int16)
            follows = np.ones((len(own), len(words)), bool)
        else:
            lasts, boundaries = lasts[parents], np.full(len(words), INSIDE, np.int16)
            follows = follows[:, parents] & (words == plan.boundaries[own, level - 1, None])
            for number, mask in zip(own, follows, strict=True):
                boundaries[mask] = number
        yield Nodes(words, parents, np.bincount(nodes).astype(np.int32), lasts, boundaries)
        rows, nodes = rows[earliest != start_mark], nodes[earliest != start_mark]


class _Sums(NamedTuple):
    keys: np.ndarray
    """These ascend, and are the context's first boundary * (V + 1) + the last word."""
    counts: np.ndarray
    preceded: np.ndarray
    parents: np.ndarray


class Boundaries:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._base = plan, plan.vocab_size + 1
        differs = np.diff(plan.boundaries, axis=0, prepend=-1) != 0
        numbers = np.arange(len(differs))
        self._firsts = [np.zeros(len(differs) + 1, np.int64)] + [
            np.maximum.accumulate(numbers * differs[:, :level].any(1)) for level in range(1, plan.order)
        ]
        """For each level, this maps a boundary to the first one that cuts through the same context."""
        self._levels: list[_Sums] = []
        for level in range(plan.order):
            self._add_level(level)

    @property
    def word_counts(self) -> np.ndarray:
        return self._levels[0].counts

    def _keys(self, level: int, batch: Batch) -> np.ndarray:
        return self._firsts[level][batch["boundaries"]] * self._base + batch["lasts"]

    def _add_level(self, level: int) -> None:
        """Sum the counts. Partitions come in order of context, so only the latest contexts can recur."""
        keys = np.arange(self._base * (level == 0))
        finished, sums = [], np.stack([keys, 0 * keys, 0 * keys])
        for partition in self._plan.partitions:
            batch = read_batch(self._plan.file("cut", partition), level)
            own = np.stack([self._keys(level, batch), batch["counts"], batch["preceded"]])
            done = sums[0].searchsorted(own[0].min() // self._base * self._base) if own.size else 0
            finished.append(sums[:, :done].copy())
            both = np.hstack([sums[:, done:], own])
            keys, which = np.unique(both[0], return_inverse=True)
            sums = np.stack([keys, *(np.bincount(which, each).astype(np.int64) for each in both[1:])])
        keys, counts, preceded = np.hstack([*finished, sums])
        parents = 0 * keys
        if level:
            below, (contexts, lasts) = self._levels[-1], np.divmod(keys, self._base)
            parents = below.keys.searchsorted(self._firsts[level - 1][contexts] * self._base + lasts)
            below.preceded[:] += np.bincount(parents, minlength=len(below.keys))
        self._levels.append(_Sums(keys, counts, preceded, parents))

    def frequencies(self) -> np.ndarray:
        """Return each level's counts of counts."""
        counts = (discounted_counts(self._plan.config, sums.counts, sums.preceded) for sums in self._levels)
        return np.array(list(map(counts_of_counts, counts)))

    def answer(self, smoothing: Smoothing) -> np.ndarray:
        """Store the estimates that each partition needs, and return the unigrams' probabilities."""
        estimates = list(self._estimates(smoothing))
        nodes_seen = [np.zeros(len(sums.keys), bool) for sums in self._levels]
        contexts_seen = np.zeros((len(self._levels), len(self._firsts[0])), bool)

        def answer_level(partition: int, level: int) -> Batch:
            sums, (probs, weights) = self._levels[level], estimates[level]
            keys = self._keys(level, read_batch(self._plan.file("cut", partition), level))
            nodes, contexts = sums.keys.searchsorted(keys), keys // self._base
            answers = {
                "probs": probs[nodes],
                "counts": sums.counts[nodes],
                "is_repeat": nodes_seen[level][nodes],
                "weights": np.where(contexts_seen[level, contexts], np.nan, weights[contexts]),
            }
            nodes_seen[level][nodes] = contexts_seen[level, contexts] = True
            return answers

        for partition in self._plan.partitions:
            answers = [answer_level(partition, level) for level in range(self._plan.order)]
            write_batches(self._plan.file("answers", partition), answers)
        return estimates[0][0]

    def _estimates(self, smoothing: Smoothing) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        probs, start_mark = np.array([1 / (self._base - 1)]), self._base - 1
        for level, sums in enumerate(self._levels):
            contexts = sums.keys // self._base
            earliest = self._plan.boundaries[contexts, level - 1] if level else sums.keys
            lower, is_first = probs[sums.parents], earliest == start_mark
            probs, weights = smoothing(Level(level, sums.counts, sums.preceded, lower, is_first, contexts))
            yield probs, weights
