"""Estimate the n-grams whose context a boundary cuts through, from the counts of all partitions.

They include every unigram. Such an n-gram may occur in several partitions, and the first of them stores it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distlm.ngram.estimation.batches import Batch, read_batch, write_batches
from distlm.ngram.estimation.plan import Plan
from distlm.ngram.estimation.smoothing import Level, Smoothing, counts_of_counts, discounted_counts


class _Sums(NamedTuple):
    keys: np.ndarray
    """These ascend, and are the context's first boundary * (V + 1) + the last word."""
    counts: np.ndarray
    preceded: np.ndarray
    parents: np.ndarray


class Boundaries:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._base = plan, plan.text.vocab_size + 1
        differs = np.diff(plan.boundaries, axis=0, prepend=-1) != 0
        numbers = np.arange(len(differs))
        self._firsts = [np.zeros(len(differs) + 1, np.int64)] + [
            np.maximum.accumulate(numbers * differs[:, :level].any(1)) for level in range(1, plan.text.order)
        ]
        """For each level, this maps a boundary to the first one that cuts through the same context."""
        self._levels: list[_Sums] = []
        for level in range(plan.text.order):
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
        counts = (discounted_counts(self._plan.config, each.counts, each.preceded) for each in self._levels)
        return np.array(list(map(counts_of_counts, counts)))

    def answer(self, smoothing: Smoothing) -> np.ndarray:
        """Store the estimates that each partition needs, and return the unigrams' probabilities."""
        estimates = list(self._estimates(smoothing))
        seen = [
            (np.zeros(len(each.keys), bool), np.zeros(len(self._firsts[0]), bool)) for each in self._levels
        ]
        for partition in self._plan.partitions:
            answers = []
            for level, (sums, (probs, weights), (nodes_seen, contexts_seen)) in enumerate(
                zip(self._levels, estimates, seen, strict=True)
            ):
                keys = self._keys(level, read_batch(self._plan.file("cut", partition), level))
                nodes, contexts = sums.keys.searchsorted(keys), keys // self._base
                answers.append(
                    {
                        "probs": probs[nodes],
                        "counts": sums.counts[nodes],
                        "is_repeat": nodes_seen[nodes],
                        "weights": np.where(contexts_seen[contexts], np.nan, weights[contexts]),
                    }
                )
                nodes_seen[nodes] = contexts_seen[contexts] = True
            write_batches(self._plan.file("answers", partition), answers)
        return estimates[0][0]

    def _estimates(self, smoothing: Smoothing) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        probs, start_mark = np.array([1 / (self._base - 1)]), self._base - 1
        for level, sums in enumerate(self._levels):
            contexts = sums.keys // self._base
            earliest = self._plan.boundaries[contexts, level - 1] if level else sums.keys
            probs, weights = smoothing(
                Level(
                    level, sums.counts, sums.preceded, probs[sums.parents], earliest == start_mark, contexts
                )
            )
            yield probs, weights
