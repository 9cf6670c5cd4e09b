"""Turn one partition's counts into its share of the model, sorted as the model's trie is."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distlm.ngram.backoff import floored_log
from distlm.ngram.estimation.batches import Batch, read_batch, write_batches
from distlm.ngram.estimation.counting import INSIDE, Nodes, numbered, read_nodes
from distlm.ngram.estimation.plan import Plan
from distlm.ngram.estimation.smoothing import Level, Smoothing, is_kept
from distlm.store.folder import Folder


@dataclass(frozen=True)
class Estimating:
    """This task stores the n-grams that pruning leaves, and the back-off weights of their contexts.

    The n-grams have a batch for each level and each range of last words. One that an earlier partition has
    too is marked as a repeat, and only brings more children. The result counts both kinds of row, by level.
    """

    plan: Plan
    partition: int
    smoothing: Smoothing
    word_edges: np.ndarray

    @property
    def result(self) -> Folder:
        return self.plan.file("sizes", self.partition)

    def __call__(self) -> Iterator[int]:
        ngrams, contexts = zip(*self._levels(), strict=True)
        write_batches(
            self.plan.file("ngrams", self.partition), itertools.chain(*map(self._by_last_word, ngrams))
        )
        write_batches(self.plan.file("contexts", self.partition), contexts)
        sizes = [int(np.count_nonzero(~each["is_repeat"])) for each in ngrams]
        self.result.put_json("", [sizes, [len(each["weights"]) for each in contexts]])
        yield 0

    def _levels(self) -> Iterator[tuple[Batch, Batch]]:
        plan, base, config = self.plan, self.plan.text.vocab_size + 1, self.plan.config
        probs, contexts = np.zeros(1), np.zeros(1, np.int64)
        above: tuple[Nodes, Batch, np.ndarray] | None = self._read(0)
        for level in range(plan.text.order):
            assert above
            (nodes, answers, is_repeat), size = above, len(above[0].words)
            above = self._read(level + 1) if level + 1 < plan.text.order else None
            preceded, children = np.zeros((2, size), np.int32)
            if above:
                preceded[:] = np.bincount(above[0].parents, minlength=size)
                is_stored = is_kept(config, level + 1, above[0].counts) & ~above[2]
                children[:] = np.bincount(above[0].parents[is_stored], minlength=size)

            # Contexts are numbered in the order that they have as nodes of the level below.
            keys, contexts = numbered(contexts[nodes.parents] * base + nodes.words * (level > 0))
            probs, weights = self.smoothing(
                Level(level, nodes.counts, preceded, probs[nodes.parents], nodes.words == base - 1, contexts)
            )
            is_cut = nodes.boundaries != INSIDE
            probs[is_cut], weights[contexts[is_cut]] = answers["probs"], answers["weights"]

            values = nodes.counts if config.smoothing == "interpolated" else floored_log(probs)
            columns = {"lasts": nodes.lasts, "words": nodes.words, "values": values}
            columns |= {"children": children, "is_repeat": is_repeat}
            kept, is_own = is_kept(config, level, nodes.counts), ~np.isnan(weights)
            yield (
                {name: each[kept] for name, each in columns.items()},
                {"words": (keys[is_own] % base).astype(np.int32), "weights": weights[is_own]},
            )

    def _read(self, level: int) -> tuple[Nodes, Batch, np.ndarray]:
        """Return a level with the whole text's counts, the answers about its boundaries, and its repeats."""
        nodes = read_nodes(self.plan, self.partition, level)
        answers, is_cut = (
            read_batch(self.plan.file("answers", self.partition), level),
            nodes.boundaries != INSIDE,
        )
        counts, is_repeat = nodes.counts.astype(np.int64), np.zeros(len(is_cut), bool)
        counts[is_cut], is_repeat[is_cut] = answers["counts"], answers["is_repeat"]
        return nodes._replace(counts=counts), answers, is_repeat

    def _by_last_word(self, ngrams: Batch) -> Iterator[Batch]:
        for start, stop in itertools.pairwise(ngrams["lasts"].searchsorted(self.word_edges)):
            yield {name: each[start:stop] for name, each in ngrams.items()}
