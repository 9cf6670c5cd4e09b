"""Turn counts into back-off probabilities, by modified Kneser-Ney, Katz or additive smoothing.

Each method is a rule that turns one level's counts, and the probabilities of the level below, into that
level's probabilities and its contexts' weights. The level below the unigrams is the uniform distribution.
A rule works on any part of a level that has all the n-grams of its contexts.
"""

import logging
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from distlm.config.schema import NgramConfig
from distlm.ngram.backoff import floored_log

_KATZ_CUTOFF = 6  # Counts from this one up are not discounted.
_FALLBACK_DISCOUNTS = 0.0, 0.5, 1.0, 1.5  # These serve when there is too little text for an estimate.
_UNIFORM_DELTA = 1e100  # It drowns any count, so a larger one would change nothing, until it overflowed.

log = logging.getLogger(__name__)


class Level(NamedTuple):
    number: int
    counts: np.ndarray
    preceded: np.ndarray
    """So many distinct words occur before each n-gram."""
    lower: np.ndarray
    """These are the probabilities of the n-grams without their earliest words."""
    starts_a_record: np.ndarray
    contexts: np.ndarray

    def by_context(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.contexts, values).astype(np.float64, copy=False)


def discounted_counts(config: NgramConfig, counts: np.ndarray, preceded: np.ndarray) -> np.ndarray:
    """Return the counts that a method discounts. Kneser-Ney takes continuation counts where they exist."""
    return counts if config.smoothing == "katz" else np.where(preceded > 0, preceded, counts)


def counts_of_counts(counts: np.ndarray) -> np.ndarray:
    return np.bincount(np.minimum(counts, _KATZ_CUTOFF + 1), minlength=_KATZ_CUTOFF + 2)


def is_kept(config: NgramConfig, level: int, counts: np.ndarray) -> np.ndarray:
    """Return the mask of a level's n-grams that pruning leaves. The last limit serves all higher orders."""
    return counts > [0, *config.prune[1 : level + 1]][-1]


@dataclass(frozen=True)
class Smoothing:
    config: NgramConfig
    vocab_size: int
    discounts: list[np.ndarray]
    """These are indexed by level and count. The last of a level serves all higher counts."""

    @classmethod
    def estimated(cls, config: NgramConfig, vocab_size: int, frequencies: np.ndarray) -> Self:
        """Estimate the discounts from each level's counts of counts."""
        estimate = _katz_discounts if config.smoothing == "katz" else _kneser_ney_discounts
        discounts, are_estimated = zip(*map(estimate, frequencies), strict=True)
        failed = [
            str(level + 1)
            for level, each in enumerate(are_estimated)
            if not each and frequencies[level].any()
        ]
        if failed and config.smoothing not in ("additive", "interpolated"):
            log.warning(
                "the discounts of order %s cannot be estimated, so fixed ones are used; this happens when "
                "the text is short or repeated, or has no rare words",
                ", ".join(failed),
            )
        return cls(config, vocab_size, list(discounts))

    def __call__(self, level: Level) -> tuple[np.ndarray, np.ndarray]:
        """Return the n-grams' probabilities, and the log back-off weights of their contexts.

        A context that pruning removes has NaN, and one whose n-grams are all pruned has -0.
        """
        kept = is_kept(self.config, level.number, level.counts)
        rule = {"katz": self._katz, "additive": self._additive}.get(self.config.smoothing, self._kneser_ney)
        probs, weights = rule(level, kept)
        logs = np.where(level.by_context(kept) > 0, floored_log(weights), np.float32(-0.0))
        logs[~is_kept(self.config, max(level.number - 1, 0), level.by_context(level.counts))] = np.nan
        return probs, logs

    def _taken(self, level: Level, counts: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """Return what each n-gram gives up to the level below. A pruned one gives up its whole count."""
        return np.where(kept, self.discounts[level.number].take(counts, mode="clip"), counts)

    def _kneser_ney(self, level: Level, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Interpolate with three discounts (Chen and Goodman, 1998), as KenLM does."""
        counts = discounted_counts(self.config, level.counts, level.preceded)
        taken, totals = self._taken(level, counts, kept), np.maximum(level.by_context(counts), 1)
        weights = level.by_context(taken) / totals
        return (counts - taken) / totals[level.contexts] + weights[level.contexts] * level.lower, weights

    def _katz(self, level: Level, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply Good-Turing discounts to counts up to 5. Only a word unseen in a context backs off."""
        counts, contexts = level.counts, level.contexts
        has_unseen = level.by_context(kept) < self.vocab_size
        taken = self._taken(level, counts, kept) * has_unseen[contexts]
        left = level.by_context(taken)
        spare = has_unseen & (left == 0)  # If nothing was discounted, unseen words share one count.
        totals = level.by_context(counts) + spare
        unseen_lower = np.maximum(1 - level.by_context(level.lower * kept), 1e-15)
        weights = np.where(has_unseen, (left + spare) / totals / unseen_lower, 1)
        return np.where(kept, (counts - taken) / totals[contexts], weights[contexts] * level.lower), weights

    def _additive(self, level: Level, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Estimate (count + delta) / (context's count + delta V), from the whole context alone."""
        counts = level.counts * (level.starts_a_record | (level.number + 1 == self.config.levels))
        delta = min(self.config.delta, _UNIFORM_DELTA)
        added = delta * self.vocab_size
        totals = level.by_context(counts) + added
        return (counts + delta) / totals[level.contexts], added / totals


def _kneser_ney_discounts(n: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the discounts for counts of 0, 1, 2, and 3 or more, and whether they could be estimated."""
    r = np.arange(1, 4)
    if n[1:5].all():
        discounts = r - (r + 1) * n[1] / (n[1] + 2 * n[2]) * n[r + 1] / n[r]
        if (discounts > 0).all():
            return np.append(0, discounts), True
    return np.array(_FALLBACK_DISCOUNTS), False


def _katz_discounts(n: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the discounts for counts of 0 to 6 or more, with 0.5 where Good-Turing's is invalid."""
    r = np.arange(1, _KATZ_CUTOFF)
    with np.errstate(divide="ignore", invalid="ignore"):
        taken = (r - (r + 1) * n[r + 1] / n[r]) / (1 - _KATZ_CUTOFF * n[_KATZ_CUTOFF] / n[1])
    is_valid = (taken > 0) & (taken < r)
    return np.concatenate([[0], np.where(is_valid, taken, 0.5), [0]]), bool(is_valid.all())
