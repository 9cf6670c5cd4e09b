"""Prepared data consists of a manifest, a vocabulary, and the shards of each split."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distlm.corpus import shards, trees
from distlm.corpus.examples import Examples, Reach
from distlm.corpus.shards import Shard, Split, TreeSplit
from distlm.corpus.vocabulary import StoredVocabulary, Vocabulary, load_counts
from distlm.errors import DamagedError, UserError
from distlm.store.folder import MANIFEST, Folder
from distlm.store.manifests import FORMATS

KIND = "data"
SPLITS = ("train", "valid", "test")
WORKSPACE = ".preparing"
"""`prepare` keeps its finished pieces in this subfolder until it has written the manifest."""


class Dataset:
    """A dataset is one or more folders of prepared data with one vocabulary, read one after another."""

    def __init__(self, *folders: Folder) -> None:
        self.folders, self.manifests = folders, [_manifest(folder) for folder in folders]
        self.vocab_size: int = self.manifests[0]["vocab_size"]
        self.vocab_fingerprint: str = self.manifests[0]["vocab_fingerprint"]
        for folder, manifest in zip(folders, self.manifests, strict=True):
            if manifest["vocab_fingerprint"] != self.vocab_fingerprint:
                cure = f"prepare its text with vocab.source={folders[0]}"
                raise UserError(f"{folder} has another vocabulary or tokenizer than {folders[0]}; {cure}")
        own = [manifest["fingerprint"] for manifest in self.manifests]
        self.fingerprint: str = own[0] if len(own) == 1 else fingerprint(own)

    @classmethod
    def at(cls, paths: Sequence[str]) -> "Dataset":
        return cls(*map(Folder, paths))

    def __str__(self) -> str:
        return " with ".join(map(str, self.folders))

    def mark_reachable(self) -> None:
        for folder in self.folders:
            folder.mark_reachable()

    def vocabulary(self) -> Vocabulary:
        return replace(Vocabulary.load(self.folders[0], self.manifests[0]), counts=self.counts())

    def counts(self) -> np.ndarray:
        counts = [load_counts(folder) for folder in self.folders]
        for folder, manifest, own in zip(self.folders, self.manifests, counts, strict=True):
            if manifest["vocab_size"] != len(own):
                cure = "restore it, or make it again"
                raise DamagedError(f"{folder} is damaged: its vocab_size is not its vocabulary's; {cure}")
        return np.sum(counts, axis=0)

    def tokens(self, split: str) -> int:
        return sum(manifest["splits"][split]["tokens"] for manifest in self.manifests)

    @property
    def held_out_fingerprint(self) -> str:
        """Return a hash of the vocabulary and the held-out text. Where it is equal, perplexities compare."""
        digests = [
            [shard["sha256"] for manifest in self.manifests for shard in manifest["splits"][name]["shards"]]
            for name in SPLITS[1:]
        ]
        return fingerprint([self.vocab_fingerprint, digests])

    def split(self, name: str, reach: Reach | int) -> Split:
        """Open a split. A number stands for the order of contexts that stay within their records."""
        if name not in SPLITS:
            raise UserError(f"there is no split called {name}; choose from {', '.join(SPLITS)}")
        found = [
            Shard(folder / shard["file"], shard["tokens"], manifest["block_tokens"])
            for folder, manifest in zip(self.folders, self.manifests, strict=True)
            for shard in manifest["splits"][name]["shards"]
        ]
        reach = reach if isinstance(reach, Reach) else Reach(reach)
        if self.has_trees:
            return TreeSplit(found, self.vocab_size, reach.order, self.vocabulary().id_of(trees.CLOSE))
        return Split(found, self.vocab_size, reach)

    @property
    def has_trees(self) -> bool:
        return bool(self.manifests[0]["tokenizer"]["name"] == trees.TOKENIZER)

    def require_text(self, what: str) -> None:
        if self.has_trees:
            raise UserError(
                f"{self} holds parse trees, and {what} needs words in order; prepare it without contexts=tree"
            )

    def to_fit_on(self, reach: Reach | int, most_tokens: int) -> Examples:
        """Return the validation split, or an even sample of it, to fit mixing weights on."""
        if not self.tokens("valid"):
            raise UserError(f"{self} has no validation split to fit weights on; prepare it with --valid FILE")
        return self.split("valid", reach).sample(most_tokens)


def _manifest(folder: Folder) -> dict[str, Any]:
    if folder.is_file(MANIFEST):
        return folder.manifest(KIND)
    if not folder.exists():
        raise UserError(f"{folder} does not exist; check the path, or make it with `distlm prepare`")
    if folder.exists(WORKSPACE):
        raise UserError(f"{folder} is not finished; let `distlm prepare` end, or run it again")
    raise UserError(f"{folder} is not prepared data; make it with `distlm prepare INPUT --out DATA`")


def describe_dataset(
    vocabulary: StoredVocabulary, splits: Mapping[str, list[dict[str, Any]]], **notes: Any
) -> dict[str, Any]:
    """Return the manifest of a dataset, given the shards of each split."""
    digests = {name: [shard["sha256"] for shard in entries] for name, entries in splits.items()}
    return {
        "kind": KIND,
        "format": FORMATS[KIND],
        "fingerprint": fingerprint([vocabulary.description["vocab_fingerprint"], digests]),
        **vocabulary.description,
        **notes,
        "block_tokens": shards.BLOCK_TOKENS,
        "splits": {
            name: {key: sum(shard[key] for shard in entries) for key in ("records", "tokens", "oov")}
            | {"shards": entries}
            for name, entries in splits.items()
        },
    }


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
