"""Join the partitions' shares of a level into the model's tensors, as streams.

The model sorts n-grams by their last word and then by context, and partitions are ranges of contexts. So
each word's n-grams are those of the first partition, then those of the second, and so on.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distlm.ngram.estimation.batches import Batch, read_batch, read_joined
from distlm.ngram.estimation.plan import Plan, partition_tokens
from distlm.ragged import ranges
from distlm.store.folder import Folder
from distlm.store.tensors import write_whole

_NO_CONTEXT = np.float32(-0.0)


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
