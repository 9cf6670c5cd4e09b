"""Turn each partition's counts into its share of the model, and join the shares into tensors, as streams.

The model sorts n-grams by their last word and then by context, and partitions are ranges of contexts. So
each word's n-grams are those of the first partition, then those of the second, and so on.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distlm.ngram.backoff import floored_log
from distlm.ngram.estimation.counting import INSIDE, Nodes, numbered, read_nodes
from distlm.ngram.estimation.plan import Batch, Plan, partition_tokens, read_batch, read_joined, write_batches
from distlm.ngram.estimation.smoothing import Level, Smoothing, is_kept
from distlm.ragged import ranges
from distlm.store.folder import Folder
from distlm.store.tensors import write_whole

_NO_CONTEXT = np.float32(-0.0)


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


def word_edges(plan: Plan, counts: np.ndarray) -> np.ndarray:
    """Cut the words into ranges whose n-grams of one level fit in memory, or that have only one word."""
    crossing = np.flatnonzero(np.diff(np.cumsum(counts) // (2 * partition_tokens(plan.config)), prepend=0))
    return np.unique([0, *crossing, *crossing + 1, len(counts)])


def unigram_tensors(plan: Plan, ranges_of_words: int) -> dict[str, np.ndarray]:
    """Return the tensors of level 0 that depend on the partitions. This level has every word."""
    size = plan.text.vocab_size + 1
    firsts, backoffs = np.zeros(size + 1, np.int64), np.full(size, _NO_CONTEXT)
    for partition in plan.partitions:
        for number in range(ranges_of_words):
            words = read_batch(plan.file("ngrams", partition), number)
            firsts[words["lasts"] + 1] += words["children"]
        contexts = read_batch(plan.file("contexts", partition), 1)
        backoffs[contexts["words"]] = contexts["weights"]
    return {"firsts": np.cumsum(firsts), "backoffs": backoffs}


@dataclass(frozen=True)
class Joining:
    """This task writes one tensor of a level above 0. Its result is the tensor's entry in the manifest."""

    plan: Plan
    name: str
    level: int
    size: int
    contexts: int
    """So many of the level's n-grams are contexts. The others end a record, and come first."""
    word_edges: np.ndarray

    @property
    def result(self) -> Folder:
        return self.plan.file(f"piece-{self.name}", self.level)

    def __call__(self) -> Iterator[int]:
        dtype, parts = {
            "words": (np.int32, lambda: self._column("words")),
            "logs": (np.float32, lambda: self._column("values")),
            "counts": (np.int64, lambda: self._column("values")),
            "firsts": (np.int64, self._firsts),
            "backoffs": (np.float32, self._backoffs),
        }[self.name]
        shape = (self.size + (self.name == "firsts"),)
        self.result.put_json(
            "", write_whole(self.plan.work.out, f"{self.name}.{self.level}", dtype, shape, parts)
        )
        yield 0

    def _column(self, name: str) -> Iterator[np.ndarray]:
        return (each[name][~each["is_repeat"]] for each in self._in_order(name))

    def _firsts(self) -> Iterator[np.ndarray]:
        """A repeat directly follows the n-gram that it repeats, so its children count as that one's."""
        total = 0
        for each in self._in_order("children"):
            ends = total + np.cumsum(each["children"], dtype=np.int64)
            yield (ends - each["children"])[~each["is_repeat"]]
            total = ends[-1] if len(ends) else total
        yield np.array([total])

    def _backoffs(self) -> Iterator[np.ndarray]:
        most = partition_tokens(self.plan.config)
        for left in range(self.size - self.contexts, 0, -most):
            yield np.full(min(left, most), _NO_CONTEXT)
        for partition in self.plan.partitions:
            yield read_batch(self.plan.file("contexts", partition), self.level + 1)["weights"]

    def _in_order(self, name: str) -> Iterator[Batch]:
        files = [self.plan.file("ngrams", partition) for partition in self.plan.partitions]
        widths = np.diff(self.word_edges)
        for number, width in enumerate(widths, self.level * len(widths)):
            if width == 1:
                yield from (read_batch(file, number) for file in files)
                continue
            found = read_joined(files, number, ["lasts", "is_repeat", name])
            starts = np.flatnonzero(np.diff(found["lasts"], prepend=-1))
            runs = found["lasts"][starts].argsort(kind="stable")
            order = ranges(starts[runs], np.diff(starts, append=len(found["lasts"]))[runs]).values
            yield {key: found[key][order] for key in (name, "is_repeat")}
