"""Rank hypotheses by score + weight * log10 P(text) + penalty * words."""

from typing import NamedTuple

import numpy as np

from distlm.tools.rescoring.nbest import Lists, words_of


class Weights(NamedTuple):
    weight: float = 0.0
    penalty: float = 0.0


class Rescoring:
    """This ranks n-best lists under any weights. It has an entry for each hypothesis, list after list."""

    def __init__(self, lists: Lists, log10_probs: np.ndarray) -> None:
        self.hypotheses, self.log10_probs = lists.hypotheses, log10_probs
        sizes = np.array([len(each) for each in lists.by_id.values()])
        self.firsts, self.list_of = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        self.scores = np.array([each.score for each in self.hypotheses])
        self.words = np.array([len(words_of(each.text)) for each in self.hypotheses], float)

    def totals(self, weights: Weights) -> np.ndarray:
        return self.scores + weights.weight * self.log10_probs + weights.penalty * self.words

    def order(self, weights: Weights) -> np.ndarray:
        """Sort each list, best first. Ties keep their order, as does everything if both weights are 0."""
        return (
            np.lexsort((-self.totals(weights), self.list_of)) if any(weights) else np.arange(len(self.scores))
        )

    def winners(self, weights: Weights) -> np.ndarray:
        """Return the hypothesis that `order` puts first in each list, without sorting."""
        if not any(weights):
            return self.firsts
        totals = self.totals(weights)
        best = np.flatnonzero(totals == np.maximum.reduceat(totals, self.firsts)[self.list_of])
        return best[best.searchsorted(self.firsts)]
