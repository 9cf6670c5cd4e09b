"""A plan divides the training tokens into partitions that each fit in a worker's memory.

A token's window is the token and then its context, nearest word first. Partitions are ranges of the windows
in order of context. So an n-gram lies in the same partition as all else that its estimate needs: the other
n-grams of its context, and the longer and shorter ones that end as it does. The exceptions are the contexts
that a boundary cuts through, which `counting.Boundaries` deals with.

Tasks pass arrays to each other as Arrow files, from which one batch can be read without the others.
"""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from distlm.config.schema import NgramConfig
from distlm.data.dataset import Dataset
from distlm.data.tokens import batch_ranges
from distlm.data.workspace import Workspace
from distlm.errors import UserError
from distlm.store.folder import Folder
from distlm.store.threads import in_threads

MOST_PARTITIONS = 4096

_TOKEN_BYTES, _LEVEL_BYTES = 150, 50  # These are per token, in the worst case that no n-gram repeats.
_SAMPLED_BLOCKS, _BLOCKS_TOGETHER, _SAMPLE_STEP = 128, 8, 37
_TIES = 2**16

Batch = Mapping[str, np.ndarray]


def partition_tokens(config: NgramConfig) -> int:
    return config.memory_mib * 2**20 // (_TOKEN_BYTES + _LEVEL_BYTES * config.levels)


def partition_count(data: Dataset, config: NgramConfig) -> int:
    count = -(-data.tokens("train") // partition_tokens(config))
    if count > MOST_PARTITIONS:
        needed = -(-count * config.memory_mib // MOST_PARTITIONS)
        raise UserError(f"{data} is too large for memory_mib={config.memory_mib}; set it to {needed} or more")
    return count


def _sort_keys(windows: np.ndarray) -> list[np.ndarray]:
    """Return the context's words and then an evenly spread number, which can divide the commonest context."""
    return [*windows.T[1:], np.arange(len(windows)) * 40_503 % _TIES]


@dataclass(frozen=True)
class Plan:
    work: Workspace
    config: NgramConfig
    data: Dataset
    classes: np.ndarray | None
    """If there are classes, each word is replaced by its own. These V + 1 ids end with the start mark's."""
    boundaries: np.ndarray
    """Row p is the sort key at which partition p ends and the next begins."""

    @classmethod
    def of(cls, work: Workspace, config: NgramConfig, data: Dataset, classes: np.ndarray | None) -> Self:
        """Put the boundaries at even quantiles of a sample."""
        undivided = cls(work, config, data, classes, np.empty(0))
        count, blocks = partition_count(data, config), len(data.split("train", 2).block_sizes)
        sampled = min(blocks, max(_SAMPLED_BLOCKS, 2 * count))
        keys = np.stack(
            _sort_keys(undivided.windows(np.arange(sampled) * blocks // sampled, _SAMPLE_STEP)), 1
        )
        order = np.lexsort(keys.T[::-1])
        return replace(undivided, boundaries=keys[order[np.arange(1, count) * len(keys) // count]])

    @property
    def order(self) -> int:
        return self.config.levels

    @property
    def vocab_size(self) -> int:
        return self.data.vocab_size if self.classes is None else int(self.classes[-1])

    def windows(self, blocks: np.ndarray, step: int = 1) -> np.ndarray:
        """Return the windows of every `step`-th token in some blocks, with the shape (tokens, order)."""
        split, parts = self.data.split("train", max(self.order, 2)), []
        for start in range(0, len(blocks), _BLOCKS_TOGETHER):
            tokens, positions = split.read(blocks[start : start + _BLOCKS_TOGETHER])
            contexts, targets = split.examples(tokens, positions[::step])
            ids = np.column_stack([targets, contexts[:, : self.order - 1]])
            parts.append((ids if self.classes is None else self.classes[ids]).astype(np.int32))
        return np.concatenate(parts)

    @property
    def partitions(self) -> range:
        return range(len(self.boundaries) + 1)

    def file(self, name: str, number: int) -> Folder:
        return self.work.own / f"{name}-{number:05}"

    def partition_of(self, windows: np.ndarray) -> np.ndarray:
        """Count the boundaries below each window. Only the windows that tie with one need another column."""
        base, rows = max(self.vocab_size + 1, _TIES), np.arange(len(windows))
        found, firsts = np.zeros(len(windows), np.int64), np.zeros(len(self.boundaries), np.int64)
        for column, own in zip(_sort_keys(windows), self.boundaries.T, strict=True):
            keys, wanted = np.append(firsts * base + own, 2**62), found[rows] * base + column[rows]
            found[rows] = places = keys.searchsorted(wanted)
            rows, firsts = rows[keys[places] == wanted], keys.searchsorted(keys[:-1])
        return found

    def block_ranges(self) -> list[range]:
        """Divide the text's blocks among the tasks that scatter them."""
        sizes = self.data.split("train", 2).block_sizes
        return [range(start, stop) for start, stop in batch_ranges(sizes, partition_tokens(self.config))]


def scatter(plan: Plan, blocks: range) -> None:
    """Read some blocks of the text, and store their windows as a batch for each partition."""
    plan.data.mark_reachable()
    windows = plan.windows(np.array(blocks))
    owners = plan.partition_of(windows).astype(np.uint16)  # NumPy sorts this type in linear time.
    ends = np.cumsum(np.bincount(owners, minlength=len(plan.partitions)))
    parts = np.split(windows.take(owners.argsort(kind="stable"), 0), ends[:-1])
    write_batches(plan.file("windows", blocks.start), ({"ids": part.ravel()} for part in parts))


def write_batches(file: Folder, batches: Iterable[Batch]) -> None:
    tables = [pa.record_batch(dict(batch)) for batch in batches]

    def chunks() -> Iterator[bytes]:
        """Hand over each batch's bytes at once, so that the whole file is never in memory."""
        with pa.ipc.new_file(written := io.BytesIO(), tables[0].schema) as writer:
            for table in tables:
                writer.write_batch(table)
                yield written.getvalue()
                written.truncate(written.seek(0))
        yield written.getvalue()

    file.put_chunks("", chunks)


def read_batch(file: Folder, number: int) -> Batch:
    def read() -> pa.RecordBatch:
        with file.open() as source:
            return pa.ipc.open_file(source).get_batch(number)

    batch = file.with_retries(read)
    return {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.schema.names}


def read_joined(files: Sequence[Folder], number: int, names: Sequence[str]) -> Batch:
    """Return some columns of the same batch of each file, one after another."""
    found = list(in_threads(lambda file: read_batch(file, number), files))
    return {name: np.concatenate([batch[name] for batch in found]) for name in names}
