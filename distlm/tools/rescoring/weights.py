"""Rank hypotheses by score + weight * log10 P(text) + penalty * words, and tune and save those weights."""

import itertools
import json
import math
import re
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa

from distlm.data.vocabulary import SPECIAL_WORDS
from distlm.data.words import UNSPACED
from distlm.errors import DamagedError, UserError
from distlm.scoring.scorer import Marks, Scorer, join_scores
from distlm.store.folder import Folder
from distlm.tools.rescoring.nbest import Lists, units_of, words_of

_SEGMENTED = re.compile(f"[{UNSPACED}] [{UNSPACED}]")
KIND, FORMAT = "rescoring weights", 1
_LARGEST_BYTES = 2**16
_PROBE_WORDS = 20
_FOLDS = 10
_OCTAVES, _REFINEMENTS = 8, (0.15, 0.04, 0.01)


class Weights(NamedTuple):
    weight: float = 0.0
    penalty: float = 0.0


class Rescoring:
    """This ranks n-best lists under any weights. It has an entry for each hypothesis, list after list."""

    def __init__(self, lists: Lists, log10_probs: np.ndarray) -> None:
        self._lists, self.hypotheses, self.log10_probs = lists, lists.hypotheses, log10_probs
        sizes = np.array([len(each) for each in lists.by_id.values()])
        self.firsts, self.list_of = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        self.scores = np.array([each.score for each in self.hypotheses])
        texts = [each.words for each in self.hypotheses]
        split = words_of if any(map(_SEGMENTED.search, texts)) else units_of
        self.words = np.array([len(split(text)) for text in texts], float)

    def totals(self, weights: Weights) -> np.ndarray:
        return self.scores + weights.weight * self.log10_probs + weights.penalty * self.words

    def order(self, weights: Weights) -> np.ndarray:
        """Sort each list, best first. Ties keep their order, as does everything if both weights are 0."""
        if not any(weights):
            return np.arange(len(self.scores))
        return np.lexsort((-self.totals(weights), self.list_of))

    def winners(self, weights: Weights) -> np.ndarray:
        """Return the hypothesis that `order` puts first in each list, without sorting."""
        if not any(weights):
            return self.firsts
        totals = self.totals(weights)
        best = np.flatnonzero(totals == np.maximum.reduceat(totals, self.firsts)[self.list_of])
        return best[best.searchsorted(self.firsts)]

    def best(self, weights: Weights) -> list[str]:
        """Return the text of each list's best hypothesis."""
        return [" ".join(words_of(self.hypotheses[at].text)) for at in self.winners(weights)]

    def write(self, weights: Weights, out: TextIO) -> None:
        """Write the lists in their new order: in Moses format, as TSV or as JSON Lines."""
        totals, order = self.totals(weights), self.order(weights)
        self._lists.write(((self.hypotheses[at], self.log10_probs[at], totals[at]) for at in order), out)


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


class SavedWeights(NamedTuple):
    """Tuned weights are saved in a JSON file that also says what they were tuned with."""

    weights: Weights
    model: str
    probe: tuple[str, float]
    """This is a text and its log10 probability. They identify the model, even if it is moved or exported."""
    options: list[str]
    """These are the command's options that change the model's scores."""
    references: str
    """This is a fingerprint of the references."""

    def write(self, file: Folder, results: dict[str, Any]) -> None:
        """Write the file. The results are for its human reader, and are never read back."""
        tuned_with = {key: value for key, value in self._asdict().items() if key != "weights"}
        content = {"kind": KIND, "format": FORMAT, **self.weights._asdict(), "tuned_with": tuned_with}
        file.put_json("", content | {"results": results})

    @classmethod
    def read(cls, file: Folder) -> "SavedWeights":
        match _content(file):
            case {"format": float(number)} if number > FORMAT:
                raise UserError(f"{file} has format {number:g}, from a newer distlm; upgrade distlm")
            case {
                "weight": float(weight),
                "penalty": float(penalty),
                "tuned_with": {
                    "model": str(model),
                    "probe": [str(text), float(log10_prob)],
                    "options": list(options),
                    "references": str(references),
                },
            } if math.isfinite(weight + penalty):
                probe, options = (text, log10_prob), list(map(str, options))
                return cls(Weights(weight, penalty), model, probe, options, references)
        raise DamagedError(
            f"{file} is damaged, or does not hold rescoring weights; make one with --tune --save-weights FILE"
        )

    def require_same(self, scorer: Scorer, options: list[str]) -> None:
        """Refuse a model or options other than those that the weights were tuned with."""
        if options != self.options:
            then, now = (" ".join(each) or "no options" for each in (self.options, options))
            raise UserError(
                f"the weights were tuned with {then}, but are used with {now}; match them, or tune again"
            )
        if not math.isclose(probe_of(scorer, self.probe[0])[1], self.probe[1], rel_tol=1e-4):
            raise UserError(
                f"the weights were tuned with another model, which was at {self.model}; tune again"
            )


def probe_of(scorer: Scorer, text: str | None = None) -> tuple[str, float]:
    """Score a text, which by default consists of the model's commonest words."""
    if text is None:
        vocabulary = scorer.model.vocabulary
        words = vocabulary.words.take(np.argsort(-vocabulary.counts, kind="stable")[:_PROBE_WORDS])
        text = " ".join(word for word in words.to_pylist() if word not in SPECIAL_WORDS)
    return text, float(join_scores(scorer.scores(pa.array([text], pa.large_string()), Marks())).log10_prob[0])


def holds_weights(file: Folder) -> bool:
    return file.is_file() and _content(file) is not None


def _content(file: Folder) -> dict[str, Any] | None:
    """Return the file's content if it says that it holds weights. Whole numbers in it are read as floats."""
    with file.stream() as stream, suppress(ValueError, RecursionError):
        content = json.loads(stream.read(_LARGEST_BYTES), parse_int=float)
        if isinstance(content, dict) and content.get("kind") == KIND:
            return content
    return None
