"""Rank hypotheses by score + weight * log10 P(text) + penalty * words, and tune the weight and penalty."""

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distlm.scoring.nbest import Lists
from distlm.scoring.scorer import Marks, Scorer, join_scores

_TOKENS_TOGETHER = 2**20
_OCTAVES, _REFINEMENTS = 8, (0.15, 0.04, 0.01)

log = logging.getLogger(__name__)


class Weights(NamedTuple):
    weight: float = 0.0
    penalty: float = 0.0


class Rescoring:
    """This scores n-best lists once. Its arrays have an entry for each hypothesis, list after list."""

    def __init__(self, lists: Lists, scorer: Scorer) -> None:
        self.hypotheses = lists.hypotheses
        sizes = np.array([len(each) for each in lists.by_id.values()])
        self.firsts, self._list_of = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        self._scores = np.array([each.score for each in self.hypotheses])
        self._words = np.array([len(each.text.split()) for each in self.hypotheses])
        texts = pa.array([each.text for each in self.hypotheses], pa.large_string())
        self.log10_probs = join_scores(scorer.scores(texts, Marks(), _TOKENS_TOGETHER)).log10_prob
        steps = np.diff(self._scores)[np.diff(self._list_of) == 0]
        if (steps > 0).any() and not (steps < 0).any():
            log.warning("the scores rise down every list, but a higher one is taken as better; negate costs")

    def totals(self, weights: Weights) -> np.ndarray:
        return self._scores + weights.weight * self.log10_probs + weights.penalty * self._words

    def order(self, weights: Weights) -> np.ndarray:
        """Sort each list, best first. Ties keep their order, as does everything if both weights are 0."""
        return np.lexsort((-self.totals(weights) * any(weights), self._list_of))

    def winners(self, weights: Weights) -> np.ndarray:
        """Return the hypothesis that `order` puts first in each list, without sorting."""
        totals = self.totals(weights) * any(weights)
        best = np.flatnonzero(totals == np.maximum.reduceat(totals, self.firsts)[self._list_of])
        return best[best.searchsorted(self.firsts)]

    def errors(self, references: Sequence[str]) -> np.ndarray:
        """Return each hypothesis's word errors against its list's reference."""
        words = [each.split() for each in references]
        pairs = zip(self.hypotheses, self._list_of.tolist(), strict=True)
        return np.array([edit_distance(words[at], each.text.split()) for each, at in pairs])

    def tuned(self, errors: np.ndarray) -> Weights:
        """Find the weights with the fewest errors on a wide grid, then on finer ones around the best.

        Decoders' scores come in any unit, so the grid is scaled by how much each term varies within a list.
        """
        score, log10_prob, words = map(self._spread, (self._scores, self.log10_probs, self._words))

        def best_of(weights: np.ndarray, penalties: np.ndarray) -> Weights:
            grid = [
                Weights(*(float(f"{each:.4g}") for each in pair))
                for pair in itertools.product(weights, penalties)
            ]
            counts = np.array([errors[self.winners(each)].sum() for each in grid])
            best = [each for each, count in zip(grid, counts, strict=True) if count == counts.min()]
            if Weights() in best:
                return Weights()
            points = np.array(best) * (log10_prob, words)  # The middle of a plateau generalises best.
            return best[int(np.abs(points - np.median(points, 0)).sum(1).argmin())]

        scales = score * 2 ** np.arange(-_OCTAVES, _OCTAVES + 0.1, 0.5)
        found = best_of(np.append(0, scales) / log10_prob, np.concatenate([-scales, [0], scales]) / words)
        for step in _REFINEMENTS:
            factors = 1 + step * np.arange(-4, 5)
            found = best_of(found.weight * factors, found.penalty * factors)
        return found

    def _spread(self, values: np.ndarray) -> float:
        means = np.bincount(self._list_of, values) / np.bincount(self._list_of)
        spread = float(np.std(values - means[self._list_of]))
        return spread if spread > 1e-9 * np.abs(values).max() else 1.0


def edit_distance(reference: Sequence[str], words: Sequence[str]) -> int:
    """Use Myers's algorithm, which holds a column of the table as bit sets of its rises and falls."""
    places: dict[str, int] = {}
    for at, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << at
    rises = every = (1 << len(reference)) - 1
    falls = 0
    for word in words:
        equal = places.get(word, 0)
        level = (((equal & rises) + rises) ^ rises) | equal | falls  # The diagonal does not rise here.
        up, down = (falls | ~(level | rises)) << 1 | 1, (level & rises) << 1
        rises, falls = (down | ~(level | up)) & every, level & up & every
    return len(words) + rises.bit_count() - falls.bit_count()
