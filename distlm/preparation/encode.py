"""The third stage: a shard is put together from ranges of parts, under the vocabulary's ids."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distlm.corpus import vocabulary
from distlm.corpus.shards import describe_shard, write_shard
from distlm.corpus.tables import read_table
from distlm.preparation.parts import CURE, Part
from distlm.preparation.workspace import Workspace
from distlm.store.folder import Folder

Range = tuple[Part, int, int]


def shard_ranges(parts: list[Part], shard_tokens: int) -> Iterator[list[Range]]:
    """All shards but the last are full, so they do not depend on how the input was cut."""
    ranges, room = list[Range](), shard_tokens
    for part in parts:
        start = 0
        while start < part.tokens:
            stop = min(part.tokens, start + room)
            ranges.append((part, start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield ranges
                ranges, room = [], shard_tokens
    if ranges:
        yield ranges


@dataclass(frozen=True)
class Encode:
    """Its result is the shard's entry in the manifest."""

    work: Workspace
    name: str
    ranges: list[Range]
    block_tokens: int
    store: bool
    """False to learn only whether the shard would be the same as one that is there."""

    @property
    def result(self) -> Folder:
        return self.work.own / f"{self.name}.json"

    def __call__(self) -> Iterator[int]:
        words = read_table(self.work.own / vocabulary.FILE, CURE, ["word"])["word"]
        ids = np.concatenate([part.ids(self.work.pieces, at, to, words) for part, at, to in self.ranges])
        if self.store:
            self.work.check()
            write_shard(self.work.out, self.name, ids, self.block_tokens)
        self.result.put_json("", describe_shard(self.name, ids))
        yield len(ids)
