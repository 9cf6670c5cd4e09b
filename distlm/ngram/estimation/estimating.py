"""Turn each partition's counts into its share of the model, and join the shares into tensors, as streams.

The model sorts n-grams by their last word and then by context, and partitions are ranges of contexts. So
each word's n-grams are those of the first partition, then those of the second, and so on.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from distlm.ngram.backoff import floored_log
from distlm.ngram.estimation.counting import INSIDE, Nodes, numbered
from distlm.ngram.estimation.plan import Batch, Plan, partition_tokens, read_batch, read_joined, write_batches
from distlm.ngram.estimation.smoothing import Level, Smoothing, is_kept
from distlm.ragged import ranges
from distlm.store.tensors import Piece, write_whole

_NO_CONTEXT = np.float32(-0.0)


class Tensor(NamedTuple):
    """This is one of the model's tensors, of a level above 0 that has `size` n-grams."""

    name: str
    level: int
    size: int
    contexts: int
    """So many of the level's n-grams are contexts. The others end a record, and come first."""


def word_edges(plan: Plan, counts: np.ndarray) -> np.ndarray:
    """Cut the words into ranges whose n-grams of one level fit in memory, or that have only one word."""
    crossing = np.flatnonzero(np.diff(np.cumsum(counts) // (2 * partition_tokens(plan.config)), prepend=0))
    return np.unique([0, *crossing, *crossing + 1, len(counts)])


def estimate_partition(
    plan: Plan, smoothing: Smoothing, edges: np.ndarray, partition: int
) -> list[list[int]]:
    """Store the n-grams that pruning leaves, and their contexts' back-off weights. Count both, by level.

    The n-grams have a batch for each level and each range of last words, between `edges`. One that an
    earlier partition has too is marked as a repeat, and only brings more children.
    """
    ngrams, contexts = zip(*_estimated_levels(plan, smoothing, partition), strict=True)
    by_last_word = (
        {name: column[start:stop] for name, column in level.items()}
        for level in ngrams
        for start, stop in itertools.pairwise(level["lasts"].searchsorted(edges))
    )
    write_batches(plan.file("ngrams", partition), by_last_word)
    write_batches(plan.file("contexts", partition), contexts)
    sizes = [int(np.count_nonzero(~level["is_repeat"])) for level in ngrams]
    return [sizes, [len(level["weights"]) for level in contexts]]


def _estimated_levels(plan: Plan, smoothing: Smoothing, partition: int) -> Iterator[tuple[Batch, Batch]]:
    base, config = plan.vocab_size + 1, plan.config
    probs, contexts = np.zeros(1), np.zeros(1, np.int64)
    above = _read_level(plan, partition, 0)
    for level in range(plan.order):
        nodes, answers, is_repeat = above
        preceded, children = np.zeros((2, len(nodes.words)), np.int32)
        if level + 1 < plan.order:
            above = _read_level(plan, partition, level + 1)
            longer, _, is_longer_repeat = above
            preceded[:] = np.bincount(longer.parents, minlength=len(preceded))
            is_stored = is_kept(config, level + 1, longer.counts) & ~is_longer_repeat
            children[:] = np.bincount(longer.parents[is_stored], minlength=len(children))

        # Contexts are numbered in the order that they have as nodes of the level below.
        keys, contexts = numbered(contexts[nodes.parents] * base + nodes.words * (level > 0))
        probs, weights = smoothing(
            Level(level, nodes.counts, preceded, probs[nodes.parents], nodes.words == base - 1, contexts)
        )
        is_cut = nodes.boundaries != INSIDE
        probs[is_cut], weights[contexts[is_cut]] = answers["probs"], answers["weights"]

        values = nodes.counts if config.smoothing == "interpolated" else floored_log(probs)
        columns = {"lasts": nodes.lasts, "words": nodes.words, "values": values}
        columns |= {"children": children, "is_repeat": is_repeat}
        kept, is_own = is_kept(config, level, nodes.counts), ~np.isnan(weights)
        yield (
            {name: column[kept] for name, column in columns.items()},
            {"words": (keys[is_own] % base).astype(np.int32), "weights": weights[is_own]},
        )


def _read_level(plan: Plan, partition: int, level: int) -> tuple[Nodes, Batch, np.ndarray]:
    """Return a level with the whole text's counts, the answers about its boundaries, and its repeats."""
    nodes = Nodes(**read_batch(plan.file("counts", partition), level))
    answers, is_cut = read_batch(plan.file("answers", partition), level), nodes.boundaries != INSIDE
    counts, is_repeat = nodes.counts.astype(np.int64), np.zeros(len(is_cut), bool)
    counts[is_cut], is_repeat[is_cut] = answers["counts"], answers["is_repeat"]
    return nodes._replace(counts=counts), answers, is_repeat


def unigram_tensors(plan: Plan, edges: np.ndarray) -> dict[str, np.ndarray]:
    """Return the tensors of level 0 that depend on the partitions. This level has every word."""
    size = plan.vocab_size + 1
    firsts, backoffs = np.zeros(size + 1, np.int64), np.full(size, _NO_CONTEXT)
    for partition in plan.partitions:
        for number in range(len(edges) - 1):
            words = read_batch(plan.file("ngrams", partition), number)
            firsts[words["lasts"] + 1] += words["children"]
        contexts = read_batch(plan.file("contexts", partition), 1)
        backoffs[contexts["words"]] = contexts["weights"]
    return {"firsts": np.cumsum(firsts), "backoffs": backoffs}


def write_tensor(plan: Plan, edges: np.ndarray, tensor: Tensor) -> Piece:
    """Join the partitions' shares of a tensor, and return its entry in the manifest."""
    in_order = partial(_in_order, plan, edges, tensor.level)

    def column(name: str) -> Iterator[np.ndarray]:
        return (batch[name][~batch["is_repeat"]] for batch in in_order(name))

    dtype, parts = {
        "words": (np.int32, lambda: column("words")),
        "logs": (np.float32, lambda: column("values")),
        "counts": (np.int64, lambda: column("values")),
        "firsts": (np.int64, lambda: _firsts(in_order("children"))),
        "backoffs": (np.float32, lambda: _backoffs(plan, tensor)),
    }[tensor.name]
    length = tensor.size + 1 if tensor.name == "firsts" else tensor.size
    return write_whole(plan.work.out, f"{tensor.name}.{tensor.level}", dtype, (length,), parts)


def _firsts(batches: Iterator[Batch]) -> Iterator[np.ndarray]:
    """A repeat directly follows the n-gram that it repeats, so its children count as that one's."""
    total = 0
    for batch in batches:
        ends = total + np.cumsum(batch["children"], dtype=np.int64)
        yield (ends - batch["children"])[~batch["is_repeat"]]
        total = ends[-1] if len(ends) else total
    yield np.array([total])


def _backoffs(plan: Plan, tensor: Tensor) -> Iterator[np.ndarray]:
    most = partition_tokens(plan.config)
    for left in range(tensor.size - tensor.contexts, 0, -most):
        yield np.full(min(left, most), _NO_CONTEXT)
    for partition in plan.partitions:
        yield read_batch(plan.file("contexts", partition), tensor.level + 1)["weights"]


def _in_order(plan: Plan, edges: np.ndarray, level: int, name: str) -> Iterator[Batch]:
    """Yield a column of a level's n-grams, and which of them are repeats, in the model's order."""
    files, widths = [plan.file("ngrams", partition) for partition in plan.partitions], np.diff(edges)
    for number, width in enumerate(widths, level * len(widths)):
        if width == 1:
            yield from (read_batch(file, number) for file in files)
            continue
        found = read_joined(files, number, ["lasts", "is_repeat", name])
        starts = np.flatnonzero(np.diff(found["lasts"], prepend=-1))
        runs = found["lasts"][starts].argsort(kind="stable")
        order = ranges(starts[runs], np.diff(starts, append=len(found["lasts"]))[runs]).values
        yield {key: found[key][order] for key in (name, "is_repeat")}
