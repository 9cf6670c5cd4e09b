"""Turn counts into back-off models, by modified Kneser-Ney, Katz or additive smoothing.

Each method is a rule that turns one level's counts, and the probabilities of the level below, into that
level's probabilities and its contexts' weights. The level below the unigrams is the uniform distribution.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distlm.ngram.backoff import Backoff, floored_log
from distlm.ngram.counting import Counts

_FALLBACK_DISCOUNTS = 0.0, 0.5, 1.0, 1.5  # These serve when there is too little text for an estimate.
_KATZ_CUTOFF = 6  # Counts from this one up are not discounted.


class Level(NamedTuple):
    number: int
    counts: np.ndarray
    lower: np.ndarray
    """These are the probabilities of the n-grams without their earliest words."""
    contexts: np.ndarray
    context_count: int

    def by_context(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.contexts, values, self.context_count).astype(np.float64, copy=False)


def kneser_ney(counted: Counts) -> Backoff:
    """Estimate interpolated Kneser-Ney with three discounts (Chen and Goodman, 1998), as KenLM does."""
    trie = counted.trie

    def rule(level: Level) -> tuple[np.ndarray, np.ndarray]:
        counts = level.counts
        if level.number + 1 < trie.order:  # Lower orders use continuation counts where they exist.
            preceded = np.bincount(trie.parents(level.number + 1), minlength=len(counts))
            counts = np.where(preceded > 0, preceded, counts)
        taken = _kneser_ney_discounts(counts)[np.minimum(counts, 3)]
        totals = level.by_context(counts)
        weights = np.where(totals > 0, level.by_context(taken) / np.maximum(totals, 1), 1)
        return (counts - taken) / totals[level.contexts] + weights[level.contexts] * level.lower, weights

    return _build(counted, rule)


def _kneser_ney_discounts(counts: np.ndarray) -> np.ndarray:
    """Return the discounts for counts of 0, 1, 2, and 3 or more."""
    n, r = np.bincount(np.minimum(counts, 5), minlength=6), np.arange(1, 4)
    if n[1:5].all():
        discounts = r - (r + 1) * n[1] / (n[1] + 2 * n[2]) * n[r + 1] / n[r]
        if (discounts > 0).all():
            return np.append(0, discounts)
    return np.array(_FALLBACK_DISCOUNTS)


def katz(counted: Counts) -> Backoff:
    """Apply Good-Turing discounts to counts up to 5. Only a word unseen in a context backs off."""

    def rule(level: Level) -> tuple[np.ndarray, np.ndarray]:
        counts, contexts, seen = level.counts, level.contexts, level.counts > 0
        has_unseen = level.by_context(seen) < counted.trie.vocab_size
        taken = _katz_discounts(counts)[np.minimum(counts, _KATZ_CUTOFF)] * has_unseen[contexts]
        left = level.by_context(taken)
        spare = has_unseen & (left == 0)  # If nothing was discounted, unseen words share one count.
        totals = level.by_context(counts) + spare
        unseen_lower = np.maximum(1 - level.by_context(level.lower * seen), 1e-15)
        weights = np.where(has_unseen, (left + spare) / totals / unseen_lower, 1)
        return np.where(seen, (counts - taken) / totals[contexts], weights[contexts] * level.lower), weights

    return _build(counted, rule)


def _katz_discounts(counts: np.ndarray) -> np.ndarray:
    """Return the discounts for counts of 0 to 6 or more, with 0.5 where Good-Turing's is invalid."""
    n, r = np.bincount(np.minimum(counts, _KATZ_CUTOFF + 1), minlength=8), np.arange(1, _KATZ_CUTOFF)
    with np.errstate(divide="ignore", invalid="ignore"):
        taken = (r - (r + 1) * n[r + 1] / n[r]) / (1 - _KATZ_CUTOFF * n[_KATZ_CUTOFF] / n[1])
    return np.concatenate([[0], np.where((taken > 0) & (taken < r), taken, 0.5), [0]])


def additive(counted: Counts, delta: float) -> Backoff:
    """Estimate (count + delta) / (context's count + delta V), from the whole context alone."""
    trie, added = counted.trie, delta * counted.trie.vocab_size

    def rule(level: Level) -> tuple[np.ndarray, np.ndarray]:
        is_whole = trie.starts_a_record(level.number) | (level.number + 1 == trie.order)
        counts = level.counts * is_whole
        totals = level.by_context(counts) + added
        return (counts + delta) / totals[level.contexts], added / totals

    return _build(counted, rule)


def _build(counted: Counts, rule: Callable[[Level], tuple[np.ndarray, np.ndarray]]) -> Backoff:
    trie, logs, backoffs = counted.trie, [], []
    probs = np.array([1 / trie.vocab_size])
    for number, (counts, contexts) in enumerate(zip(counted.counts, trie.contexts(), strict=True)):
        probs, weights = rule(Level(number, counts, probs[trie.parents(number)], contexts, len(probs)))
        logs.append(floored_log(probs))
        backoffs.append(floored_log(weights))
    logs[0][trie.vocab_size] = floored_log(np.zeros(()))
    return Backoff(trie, logs, backoffs[1:])
