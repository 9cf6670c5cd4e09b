"""Count word errors against references, and measure how certain a change in their rate is."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from distlm.randomness import generator
from distlm.scoring.nbest import words_of
from distlm.scoring.rescoring import Rescoring

KINDS = ("substitutions", "insertions", "deletions")
_RESAMPLES = 2000
_FEWEST_CHANGES = 6  # Five changes all go the same way by chance once in 16 times, which is more than 5%.


class WordErrors:
    """This compares hypotheses with their references. A choice has one hypothesis from each list."""

    def __init__(self, scored: Rescoring, references: Sequence[str]) -> None:
        words = [words_of(each) for each in references]
        self._firsts, self._lengths = scored.firsts, np.array([len(each) for each in words])

        def pair(at: int) -> tuple[list[str], list[str]]:
            return words[scored.list_of[at]], words_of(scored.hypotheses[at].text)

        self.counts = np.array([edit_distance(*pair(at)) for at in range(len(scored.hypotheses))])
        self.oracle = np.lexsort((self.counts, scored.list_of))[scored.firsts]
        """This is the choice with the fewest errors."""
        self._kinds = cache(lambda at: errors_by_kind(*pair(at)) if self.counts[at] else (0, 0, 0))

    def rate(self, choice: np.ndarray) -> float:
        return float(self.counts[choice].sum() / self._lengths.sum())

    def by_kind(self, choice: np.ndarray) -> dict[str, int]:
        return dict(zip(KINDS, np.sum([self._kinds(at) for at in choice.tolist()], 0).tolist(), strict=True))

    def change(self, choice: np.ndarray, is_cross_validated: bool = False) -> dict[str, Any]:
        """Compare a choice with the decoder's. There is no interval if very few lists changed.

        In cross-validation each fold chooses the weights of the others, so their errors are not independent.
        That can double the variance that the bootstrap finds, and the interval is widened to allow for it.
        """
        changes = self.counts[choice] - self.counts[self._firsts]
        change, widening = changes.sum() / self._lengths.sum(), 2**0.5 if is_cross_validated else 1
        interval = change + widening * (bootstrap_interval(changes, self._lengths) - change)
        return {
            "wer": float(change),
            "interval": interval.tolist() if np.count_nonzero(changes) >= _FEWEST_CHANGES else None,
            "lists_better": int((changes < 0).sum()),
            "lists_worse": int((changes > 0).sum()),
        }


def bootstrap_interval(changes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return a 95% interval on the change in errors per word.

    It resamples whole lists, because the errors within a sentence are not independent.
    """
    random = generator(("bootstrap",))
    samples = (random.randint(len(changes), size=len(changes)) for _ in range(_RESAMPLES))
    rates = [changes[each].sum() / max(lengths[each].sum(), 1) for each in samples]
    return np.quantile(rates, [0.025, 0.975])


def errors_by_kind(reference: Sequence[str], words: Sequence[str]) -> tuple[int, int, int]:
    """Count each of `KINDS`. Of the alignments with the fewest errors, it takes one with the most matches."""
    gap = len(words) + 1  # A substitution costs 1 more than a gap, so a cost's remainder counts them.
    ramp, found = gap * np.arange(gap), np.array(words, object)
    row = ramp.copy()
    for word in reference:
        row[1:] = np.minimum(row[1:] + gap, row[:-1] + (gap + 1) * (found != word))
        row[0] += gap
        row = np.minimum.accumulate(row - ramp) + ramp  # This allows for any run of insertions.
    errors, substitutions = divmod(int(row[-1]), gap)
    insertions = (errors - substitutions + len(words) - len(reference)) // 2
    return substitutions, insertions, errors - substitutions - insertions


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
