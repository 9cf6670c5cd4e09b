"""A plan divides the training tokens into partitions that each fit in a worker's memory.

A token's window is the token and then its context, nearest word first. Partitions are ranges of the windows
in order of context. So an n-gram lies in the same partition as all else that its estimate needs: the other
n-grams of its context, and the longer and shorter ones that end as it does. The exceptions are the contexts
that a boundary cuts through, which `boundaries` deals with.
"""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from distlm.config.schema import NgramConfig
from distlm.data.dataset import Dataset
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


@dataclass(frozen=True)
class Text:
    """This is the training split, with each word replaced by its class if there are any."""

    data: Dataset
    order: int
    classes: np.ndarray | None
    """These V + 1 ids end with the start mark's."""

    @property
    def vocab_size(self) -> int:
        return self.data.vocab_size if self.classes is None else int(self.classes[-1])

    def block_sizes(self) -> np.ndarray:
        return self.data.split("train", 2).block_sizes

    def windows(self, blocks: np.ndarray, step: int = 1) -> np.ndarray:
        """Return the windows of every `step`-th token in some blocks, with the shape (tokens, order)."""
        split, parts = self.data.split("train", max(self.order, 2)), []
        for start in range(0, len(blocks), _BLOCKS_TOGETHER):
            tokens, positions = split.read(blocks[start : start + _BLOCKS_TOGETHER])
            contexts, targets = split.examples(tokens, positions[::step])
            ids = np.column_stack([targets, contexts[:, : self.order - 1]])
            parts.append((ids if self.classes is None else self.classes[ids]).astype(np.int32))
        return np.concatenate(parts)


def _sort_keys(windows: np.ndarray) -> list[np.ndarray]:
    """Return the context's words and then an evenly spread number, which can divide the commonest context."""
    return [*windows.T[1:], np.arange(len(windows)) * 40_503 % _TIES]


@dataclass(frozen=True)
class Plan:
    work: Workspace
    config: NgramConfig
    text: Text
    boundaries: np.ndarray
    """Row p is the sort key at which partition p ends and the next begins."""

    @classmethod
    def of(cls, work: Workspace, config: NgramConfig, text: Text) -> Self:
        """Put the boundaries at even quantiles of a sample."""
        count, blocks = partition_count(text.data, config), len(text.block_sizes())
        sampled = min(blocks, max(_SAMPLED_BLOCKS, 2 * count))
        keys = np.stack(_sort_keys(text.windows(np.arange(sampled) * blocks // sampled, _SAMPLE_STEP)), 1)
        return cls(
            work, config, text, keys[np.lexsort(keys.T[::-1])[np.arange(1, count) * len(keys) // count]]
        )

    @property
    def partitions(self) -> range:
        return range(len(self.boundaries) + 1)

    def file(self, name: str, number: int) -> Folder:
        return self.work.own / f"{name}-{number:05}"

    def partition_of(self, windows: np.ndarray) -> np.ndarray:
        """Count the boundaries below each window. Only the windows that tie with one need another column."""
        base, rows = max(self.text.vocab_size + 1, _TIES), np.arange(len(windows))
        found, firsts = np.zeros(len(windows), np.int64), np.zeros(len(self.boundaries), np.int64)
        for column, own in zip(_sort_keys(windows), self.boundaries.T, strict=True):
            keys, wanted = np.append(firsts * base + own, 2**62), found[rows] * base + column[rows]
            found[rows] = places = keys.searchsorted(wanted)
            rows, firsts = rows[keys[places] == wanted], keys.searchsorted(keys[:-1])
        return found

    def scatterings(self) -> list["Scattering"]:
        ends = np.cumsum(self.text.block_sizes()) - 1
        cuts = np.flatnonzero(np.diff(ends // partition_tokens(self.config))) + 1
        return [Scattering(self, range(*pair)) for pair in itertools.pairwise([0, *cuts, len(ends)])]


@dataclass(frozen=True)
class Scattering:
    """This task reads some blocks of the text, and stores their windows as a batch for each partition."""

    plan: Plan
    blocks: range

    @property
    def result(self) -> Folder:
        return self.plan.file("windows", self.blocks.start)

    def __call__(self) -> Iterator[int]:
        self.plan.text.data.mark_reachable()
        windows = self.plan.text.windows(np.array(self.blocks))
        owners = self.plan.partition_of(windows).astype(np.uint16)  # NumPy sorts this type in linear time.
        ends = np.cumsum(np.bincount(owners, minlength=len(self.plan.partitions)))
        parts = np.split(windows.take(owners.argsort(kind="stable"), 0), ends[:-1])
        write_batches(self.result, ({"ids": part.ravel()} for part in parts))
        yield len(windows)


def write_batches(file: Folder, batches: Iterable[Batch]) -> None:
    tables = [pa.record_batch(dict(each)) for each in batches]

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
    return {name: np.concatenate([each[name] for each in found]) for name in names}
