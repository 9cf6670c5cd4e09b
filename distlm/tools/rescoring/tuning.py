"""Find the weight and the penalty that make the fewest word errors, and cross-validate that search."""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from distlm.tools.rescoring.ranking import Rescoring, Weights

_FOLDS = 10
_OCTAVES, _REFINEMENTS = 8, (0.15, 0.04, 0.01)


class Tuned(NamedTuple):
    weights: Weights
    """These are fitted to all the lists."""
    held_out: np.ndarray | None
    """This has each list's winner under weights fitted to the other folds. One list alone gives None."""


def tune(scored: Rescoring, errors: np.ndarray) -> Tuned:
    """Search a wide grid, then finer ones around the best, given each hypothesis's word errors.

    Decoders' scores come in any unit, so the grid is scaled by how much each term varies within a list. That
    needs no references, so all folds share the grid, and each point is evaluated once. A fold is a run of
    consecutive lists, because neighbours often share a speaker or a topic.
    """
    lists = len(scored.firsts)
    folds = min(_FOLDS, lists)
    fold_of = np.arange(lists) * folds // lists
    score, log10_prob, words = (
        _spread(each, scored.list_of) for each in (scored.scores, scored.log10_probs, scored.words)
    )

    @cache
    def errors_by_fold(weights: Weights) -> np.ndarray:
        return np.bincount(fold_of, errors[scored.winners(weights)])

    def best_of(weights: np.ndarray, penalties: np.ndarray, used: np.ndarray) -> Weights:
        rounded = ([float(f"{each:.4g}") for each in axis] for axis in (weights, penalties))
        grid = list(itertools.starmap(Weights, itertools.product(*rounded)))
        counts = np.array([errors_by_fold(each) for each in grid]) @ used
        best = list(itertools.compress(grid, counts == counts.min()))
        if Weights() in best:
            return Weights()
        points = np.array(best) * (log10_prob, words)  # The middle of a plateau generalises best.
        return best[int(np.abs(points - np.median(points, 0)).sum(1).argmin())]

    def fitted(used: np.ndarray) -> Weights:
        scales = score * 2 ** np.arange(-_OCTAVES, _OCTAVES + 0.1, 0.5)
        penalties = np.concatenate([-scales, [0], scales]) / words
        found = best_of(np.append(0, scales) / log10_prob, penalties, used)
        for step in _REFINEMENTS:
            factors = 1 + step * np.arange(-4, 5)
            found = best_of(found.weight * factors, found.penalty * factors, used)
        return found

    held_out = [scored.winners(fitted(np.arange(folds) != fold))[fold_of == fold] for fold in range(folds)]
    return Tuned(fitted(np.ones(folds)), np.concatenate(held_out) if folds > 1 else None)


def _spread(values: np.ndarray, list_of: np.ndarray) -> float:
    values, list_of = values[np.isfinite(values)], list_of[np.isfinite(values)]
    if not len(values):
        return 1.0
    means = np.bincount(list_of, values) / np.maximum(np.bincount(list_of), 1)
    spread = float(np.std(values - means[list_of]))
    return spread if spread > 1e-9 * np.abs(values).max() else 1.0
