"""Prepared data: a manifest, a vocabulary, and each split as one stream of ids in Parquet shards.

A shard's row groups are its blocks. All but the last hold exactly `block_tokens` ids, so the manifest
alone says where any token is.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distlm.config.schema import TokenizerConfig
from distlm.corpus.examples import Examples, concatenate, examples_at
from distlm.corpus.vocabulary import END, UNKNOWN, Vocabulary
from distlm.errors import DamagedError, UserError
from distlm.storage import MANIFEST, Folder

KIND, FORMAT = "data", 1
SPLITS = ("train", "valid", "test")

BLOCK_TOKENS, SHARD_BLOCKS = 2**14, 2**9
_SAMPLED_BLOCKS = 128

Streams = Mapping[str, Callable[[], Iterable[np.ndarray]]]
"""For each split, a way to go through its ids a shard at a time. Only the last may end within a block."""


class Dataset:
    def __init__(self, folder: Folder) -> None:
        if not folder.exists():
            raise UserError(f"{folder} does not exist; check the path, or make it with `distlm prepare`")
        if not folder.is_file(MANIFEST):
            raise UserError(f"{folder} is not prepared data; make it with `distlm prepare INPUT --out DATA`")
        self.folder = folder
        self.manifest = folder.manifest(KIND, FORMAT)
        self.vocab_size: int = self.manifest["vocab_size"]
        self.fingerprint: str = self.manifest["fingerprint"]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder, TokenizerConfig(**self.manifest["tokenizer"]))

    def tokens(self, split: str) -> int:
        return int(self.manifest["splits"][split]["tokens"])

    def split(self, name: str, order: int) -> "Split":
        if name not in SPLITS:
            raise UserError(f"there is no split called {name}; choose from {', '.join(SPLITS)}")
        return Split(self, self.manifest["splits"][name]["shards"], order)


class Split:
    """One split, read a block at a time as examples of the given order."""

    def __init__(self, data: Dataset, shards: list[dict[str, Any]], order: int) -> None:
        self._folder, self._vocab_size, self._order = data.folder, data.vocab_size, order
        self._files = [shard["file"] for shard in shards]
        size = data.manifest["block_tokens"]
        lengths = np.array([shard["tokens"] for shard in shards], dtype=np.int64)
        self._first_blocks = np.concatenate([[0], np.cumsum(-(-lengths // size))])
        self.block_sizes = np.full(self._first_blocks[-1], size)
        self.block_sizes[self._first_blocks[1:] - 1] = (lengths - 1) % size + 1
        self.tokens = int(lengths.sum())
        self._shard = lru_cache(maxsize=2)(self._open_shard)
        self._block = lru_cache(maxsize=2)(self._read_block)

    def read(self, blocks: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The blocks' ids, each after the words that lead up to it, and the positions of their own ids."""
        history = self._order - 1
        parts, positions, end = [], [], 0
        for block in map(int, blocks):
            before = self._block(block - 1)[-history:] if block else np.empty(0, np.int32)
            parts += [np.full(history - len(before), END, np.int32), before, self._block(block)]
            start, end = end + history, end + history + len(parts[-1])
            positions.append(np.arange(start, end, dtype=np.int32))
        return np.concatenate(parts), np.concatenate(positions)

    def examples(self, tokens: np.ndarray, positions: np.ndarray) -> Examples:
        return examples_at(tokens, positions, self._order, self._vocab_size)

    def __iter__(self) -> Iterator[Examples]:
        """Every example once, in order."""
        for block in range(len(self.block_sizes)):
            yield self.examples(*self.read([block]))

    def sample(self, size: int) -> Examples:
        """All the examples if there are at most `size`, and otherwise that many, spread evenly."""
        if self.tokens <= size:
            return concatenate(list(self))
        count = len(self.block_sizes)
        wanted = min(count, max(_SAMPLED_BLOCKS, 2 * size * count // self.tokens + 1))
        tokens, positions = self.read(np.arange(wanted) * count // wanted)
        size = min(size, len(positions))
        return self.examples(tokens, positions[np.arange(size) * len(positions) // size])

    def _open_shard(self, shard: int) -> pq.ParquetFile:
        return pq.ParquetFile(self._folder.open(self._files[shard]), page_checksum_verification=True)

    def _read_block(self, block: int) -> np.ndarray:
        shard = int(np.searchsorted(self._first_blocks, block, side="right")) - 1
        group = block - self._first_blocks[shard]
        try:
            table = self._folder.patiently(
                lambda: self._shard(shard).read_row_group(group, use_threads=False)
            )
            if len(table) != self.block_sizes[block]:
                raise OSError("the manifest gives another length")
        except (OSError, pa.ArrowException) as error:
            path = self._folder / self._files[shard]
            raise DamagedError(f"{path} is missing or damaged; prepare the data again") from error
        return table["token"].to_numpy()


def write_dataset(folder: Folder, vocabulary: Vocabulary, streams: Streams, **notes: Any) -> Dataset:
    vocabulary.save(folder)
    splits = {}
    for name, stream in streams.items():
        split: dict[str, Any] = {"records": 0, "tokens": 0, "oov": 0, "shards": []}
        for index, ids in enumerate(stream()):
            split["records"] += int((ids == END).sum())
            split["tokens"] += len(ids)
            split["oov"] += int((ids == UNKNOWN).sum())
            split["shards"].append(write_shard(folder, f"{name}-{index:05}.parquet", ids, BLOCK_TOKENS))
        splits[name] = split
    manifest = {
        "kind": KIND,
        "format": FORMAT,
        "fingerprint": fingerprint(vocabulary, streams),
        "vocab_size": len(vocabulary),
        "vocab_fingerprint": vocabulary.fingerprint,
        **notes,
        "tokenizer": asdict(vocabulary.tokenizer),
        "block_tokens": BLOCK_TOKENS,
        "splits": splits,
    }
    folder.put_json(MANIFEST, manifest)
    return Dataset(folder)


def fingerprint(vocabulary: Vocabulary, streams: Streams) -> str:
    """Of the vocabulary and every token, however they are cut into shards."""
    digest = hashlib.sha256(vocabulary.fingerprint.encode())
    for name, stream in streams.items():
        digest.update(name.encode())
        for ids in stream():
            digest.update(ids.astype("<i4").tobytes())
    return digest.hexdigest()[:16]


def write_shard(folder: Folder, name: str, ids: np.ndarray, block_tokens: int) -> dict[str, Any]:
    """Store a run of ids, and return its entry for the manifest."""
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.table({"token": pa.array(ids, pa.int32())}),
        sink,
        row_group_size=block_tokens,
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    folder.put(name, sink.getvalue().to_pybytes())
    return {"file": name, "tokens": len(ids)}
