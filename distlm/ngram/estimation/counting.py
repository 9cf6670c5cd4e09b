"""Count the n-grams of one partition into a trie of its own, with one sort for each level."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distlm.ngram.estimation.batches import Batch, read_batch, read_joined, write_batches
from distlm.ngram.estimation.plan import Plan
from distlm.ngram.estimation.smoothing import counts_of_counts, discounted_counts
from distlm.store.folder import Folder

INSIDE = -1


class Nodes(NamedTuple):
    """These are one level of a partition's trie. Its level 0 has only the words that occur there."""

    words: np.ndarray
    parents: np.ndarray
    counts: np.ndarray
    lasts: np.ndarray
    """These are the n-grams' last words, which ascend."""
    boundaries: np.ndarray
    """If a boundary cuts through an n-gram's context, this is its number, and otherwise `INSIDE`."""


def numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct keys in order, and each key's place among them.

    Where a key leaves room for its position in 63 bits, one plain sort does that three times as fast.
    """
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.unique(keys, return_inverse=True)
    packed, places = keys << bits | np.arange(len(keys)), np.empty(len(keys), np.int64)
    packed.sort()
    is_first = np.diff(ordered := packed >> bits, prepend=-1) != 0
    places[packed & (1 << bits) - 1] = np.cumsum(is_first) - 1
    return ordered[is_first], places


def read_nodes(plan: Plan, partition: int, level: int) -> Nodes:
    return Nodes(**read_batch(plan.file("counts", partition), level))


@dataclass(frozen=True)
class Counting:
    """This task stores a partition's trie, its boundaries' n-grams, and the others' counts of counts."""

    plan: Plan
    partition: int

    @property
    def result(self) -> Folder:
        return self.plan.file("frequencies", self.partition)

    def __call__(self) -> Iterator[int]:
        levels, shared, frequencies = list(self._levels()), list[Batch](), []
        write_batches(self.plan.file("counts", self.partition), (each._asdict() for each in levels))
        for nodes, above in zip(levels, [*levels[1:], None], strict=True):
            children = above.parents[above.boundaries == INSIDE] if above else np.empty(0, np.int32)
            preceded, is_cut = np.bincount(children, minlength=len(nodes.words)), nodes.boundaries != INSIDE
            frequencies.append(
                counts_of_counts(discounted_counts(self.plan.config, nodes.counts, preceded)[~is_cut])
            )
            columns = {"boundaries": nodes.boundaries, "lasts": nodes.lasts, "counts": nodes.counts}
            shared.append({name: each[is_cut] for name, each in (columns | {"preceded": preceded}).items()})
        write_batches(self.plan.file("cut", self.partition), shared)
        self.result.put_json("", np.array(frequencies).tolist())
        yield int(levels[0].counts.sum())

    def _levels(self) -> Iterator[Nodes]:
        plan, start_mark = self.plan, self.plan.text.vocab_size
        files = [each.result for each in plan.scatterings()]
        windows = read_joined(files, self.partition, ["ids"])["ids"].reshape(-1, plan.text.order)
        rows, nodes = np.arange(len(windows), dtype=np.int32), np.zeros(len(windows), np.int64)
        own = [each for each in (self.partition - 1, self.partition) if each in range(len(plan.boundaries))]
        for level in range(plan.text.order):
            earliest = windows[rows, level]
            keys, nodes = numbered(nodes * (start_mark + 1) + earliest)
            parents, words = (each.astype(np.int32) for each in np.divmod(keys, start_mark + 1))
            if level == 0:  # Every boundary cuts through the empty context.
                lasts, boundaries = words, np.zeros(len(words), np.int16)
                follows = np.ones((len(own), len(words)), bool)
            else:
                lasts, boundaries = lasts[parents], np.full(len(words), INSIDE, np.int16)
                follows = follows[:, parents] & (words == plan.boundaries[own, level - 1, None])
                for number, mask in zip(own, follows, strict=True):
                    boundaries[mask] = number
            yield Nodes(words, parents, np.bincount(nodes).astype(np.int32), lasts, boundaries)
            rows, nodes = rows[earliest != start_mark], nodes[earliest != start_mark]
