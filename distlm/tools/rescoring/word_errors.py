"""Count word errors against references, and measure how certain a change in their rate is."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from distlm.randomness import generator
from distlm.tools.rescoring.nbest import Lists, caseless, units_of, words_of
from distlm.tools.rescoring.weights import Rescoring

KINDS = ("substitutions", "insertions", "deletions")
_RESAMPLES = 2000
_FEWEST_CHANGES = 6  # Five changes all go the same way by chance once in 16 times, which is more than 5%.
_HYPOTHESES_MATCHED = 5  # This many from each list are enough to tell whose reference is whose.
_CHANCE_FIT = 0.15  # Unrelated sentences may share this much of their words.
_MOST_LOST_IN_A_RUN = 4  # A run of lists may lose this many whole references to its neighbours by chance.


class WordErrors:
    """This compares hypotheses with their references. A choice has one hypothesis from each list."""

    def __init__(self, scored: Rescoring, references: Sequence[str]) -> None:
        words = [_compared(each) for each in references]
        self._firsts, self._lengths = scored.firsts, np.array([len(each) for each in words])

        self.units = int(self._lengths.sum())

        def pair(at: int) -> tuple[list[str], list[str]]:
            return words[scored.list_of[at]], _compared(scored.hypotheses[at].words)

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


def are_mismatched(lists: Lists, references: Sequence[str]) -> bool:
    """Test whether each reference fits its own list better than it fits the lists on either side.

    Even a bad recogniser wins that comparison far more often than it loses. References in the wrong order or
    for other lists lose as often as they win, and those that slip by a line lose heavily from there on.
    """
    heard = [
        [_compared(hypothesis.words) for hypothesis in hypotheses[:_HYPOTHESES_MATCHED]]
        for hypotheses in lists.by_id.values()
    ]

    def fit(reference: list[str], at: int) -> float:
        """Return the share of the reference's words that a list gets right."""
        right = max(max(len(reference), len(words)) - edit_distance(reference, words) for words in heard[at])
        return right / max(len(reference), 1)

    compared = list(map(_compared, references))
    fits = np.array(
        [
            [fit(reference, (at + step) % len(heard)) for step in (0, -1, 1)]
            for at, reference in enumerate(compared)
        ]
    )
    # In prompted speech neighbours may have the same reference, and then say nothing of the order.
    texts = np.array(list(map(" ".join, compared)), object)
    differs = np.stack([texts != np.roll(texts, step) for step in (1, -1)], axis=1)
    leads = (fits[:, :1] - fits[:, 1:]) * differs
    wins, losses, running_lead = (leads > 0).sum(), (leads < 0).sum(), leads.sum(1).cumsum()
    worst_run = (np.maximum.accumulate(running_lead) - running_lead).max()
    could_be_chance = fits[:, 0].mean() < _CHANCE_FIT and wins - losses <= 3 * (wins + losses) ** 0.5
    return bool(could_be_chance or wins < 2 * losses or worst_run > _MOST_LOST_IN_A_RUN)


def _compared(text: str) -> list[str]:
    words = map(caseless, words_of(text))
    return [
        unit for word in words for unit in ([word] if word.isascii() and word.strip() else units_of(word))
    ]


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
