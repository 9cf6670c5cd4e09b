"""The last stage assembles each shard from ranges of parts, and maps it to the vocabulary's ids."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distlm.data import vocabulary
from distlm.data.preparation.parts import CURE, Part
from distlm.data.shards import describe_shard, write_shard
from distlm.data.tables import read_table
from distlm.data.workspace import Workspace
from distlm.store.folder import Folder

Range = tuple[Part, int, int]


def shard_ranges(parts: list[Part], shard_tokens: int) -> Iterator[list[Range]]:
    """Yield each shard's ranges. All but the last are full, however the input was divided."""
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
    """This task encodes one shard. Its result is the shard's entry in the manifest."""

    work: Workspace
    name: str
    ranges: list[Range]
    block_tokens: int
    store: bool
    """If this is False, the shard is only described, to compare it with one that already exists."""

    @property
    def result(self) -> Folder:
        return self.work.own / f"{self.name}.json"

    def __call__(self) -> Iterator[int]:
        words = read_table(self.work.own / vocabulary.FILE, CURE, ["word"])["word"]
        found = (part.ids(self.work.own, start, stop, words) for part, start, stop in self.ranges)
        runs, unknown_bytes = zip(*found, strict=True)
        ids = np.concatenate(runs)
        if self.store:
            self.work.check()
            entry = write_shard(self.work.out, self.name, ids, self.block_tokens)
        else:
            entry = describe_shard(self.name, ids)
        self.result.put_json("", entry | {"unknown_bytes": sum(unknown_bytes)})
        yield len(ids)
