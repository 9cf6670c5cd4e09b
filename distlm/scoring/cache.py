"""A cache predicts that the text will repeat one of its last N words.

Each of those words gets a weight in proportion to exp(sharpness x similarity - forgetting x ln(age)), and a
word's probability is the sum over its occurrences. The similarity is the cosine between a network's states
before that occurrence and now (Grave et al., 2017). Without a network, the cache only counts.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from distlm.data.examples import NO_TEXT, Examples, Passage, Reach, examples_at
from distlm.data.vocabulary import END

MOST_WORDS = 10_000

_QUERIES, _STATES = 256, 2**14
_SHARPNESSES, _FORGETTINGS = (2.0, 4.0, 6.0, 8.0, 11.0, 14.0, 18.0, 24.0), (0.0, 0.25, 0.5, 0.75, 1.0)


class Keys(Protocol):
    """A network gives the cache its states."""

    reach: Reach

    def states(self, contexts: np.ndarray) -> np.ndarray: ...


class Weighting(NamedTuple):
    sharpness: float = 0.0
    forgetting: float = 0.0


@dataclass
class Cache:
    size: int
    vocab_size: int
    keys: Keys | None
    weighting: Weighting = Weighting()

    @property
    def reach(self) -> Reach:
        return Reach(self.keys.reach.order if self.keys else 2, True, self.size)

    def description(self) -> dict[str, Any]:
        return {"size": self.size, **self.weighting._asdict()}

    def candidates(self) -> list[Weighting]:
        """Return the weightings to choose from."""
        return list(
            itertools.starmap(
                Weighting, itertools.product(_SHARPNESSES if self.keys else (0.0,), _FORGETTINGS)
            )
        )

    def probs(self, examples: Examples) -> np.ndarray:
        """Return each target's probability, or NaN where there is no earlier word to go by."""
        return self.probs_under(examples, [self.weighting])[0]

    def probs_under(self, examples: Examples, weightings: Sequence[Weighting]) -> np.ndarray:
        found = np.full((len(weightings), examples.size), np.nan)
        if not isinstance(examples, Passage):
            return found
        places, which = np.unique(examples.positions, return_inverse=True)
        by_place = np.argsort(which, kind="stable")
        edges = np.append(0, np.cumsum(np.bincount(which)))
        for part, words, similarities, ages in self._comparisons(examples, places):
            chosen = by_place[edges[part.start] : edges[part.stop]]
            rows, targets = which[chosen] - part.start, examples.targets[chosen]
            is_alone = part.stop - part.start == 1  # One position may be asked about every word.
            matches = None if is_alone else np.nonzero(words == targets[:, None])
            is_seen, log_ages = ages > 0, np.log(np.maximum(ages, 1))
            is_empty = ~is_seen.any(1)
            for number, (sharpness, forgetting) in enumerate(weightings):
                # Cosines are at most 1 and ages at least 1, so no weight overflows.
                weights = np.exp(sharpness * similarities - forgetting * log_ages) * is_seen
                if matches is None:
                    sums = np.bincount(np.maximum(words, 0), weights[0], self.vocab_size)[targets]
                else:
                    sums = np.bincount(matches[0], weights[rows[matches[0]], matches[1]], len(rows))
                found[number, chosen] = (
                    sums / np.where(is_empty, np.nan, weights.sum(1, dtype=np.float64))[rows]
                )
        return found

    def _comparisons(
        self, text: Passage, places: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray, Any, np.ndarray]]:
        """Yield a few places at a time, the words before them, their similarities, and their ages.

        The age of a word that a place may not see is 0.
        """
        for group in _near(places, _STATES):
            start, stop = max(places[group.start] - self.size, 0), places[group.stop - 1] + 1
            is_edge = text.tokens[start:stop] <= (NO_TEXT if text.crosses else END)
            oldest = np.maximum.accumulate(
                np.where(np.append(False, is_edge[:-1]), np.arange(stop - start), 0)
            )
            first = start + oldest[places[group.start] - start]
            states = self._directions(text, np.arange(first, stop))
            for part in _near(places[group], _QUERIES):
                now = places[group][part]
                floors = np.maximum(start + oldest[now - start], now - self.size)
                earlier = np.arange(floors[0], now[-1])
                ages = (now[:, None] - earlier).astype(np.float32)
                ages[(ages < 1) | (earlier < floors[:, None])] = 0
                similarities = 0 if states is None else states[now - first] @ states[earlier - first].T
                yield (
                    slice(group.start + part.start, group.start + part.stop),
                    text.tokens[earlier],
                    similarities,
                    ages,
                )

    def _directions(self, text: Passage, positions: np.ndarray) -> np.ndarray | None:
        if not self.keys:
            return None
        reach = Reach(self.keys.reach.order, self.keys.reach.crosses and text.crosses)
        states = self.keys.states(examples_at(text.tokens, positions, self.vocab_size, reach).contexts)
        return np.asarray(states / np.maximum(np.linalg.norm(states, axis=1, keepdims=True), 1e-12))


def _near(places: np.ndarray, distance: int) -> Iterator[slice]:
    """Cut sorted places into runs that each lie within a distance."""
    start = 0
    while start < len(places):
        yield slice(start, start := int(places.searchsorted(places[start] + distance)))
