"""Prepared data consists of a manifest, a vocabulary, and the shards of each split."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distlm.data import shards, trees
from distlm.data.copies import Words, find_copies, report_copies
from distlm.data.examples import Examples, Reach
from distlm.data.shards import NO_RANGES, Shard, Split, TreeSplit
from distlm.data.vocabulary import END, Vocabulary, load_counts
from distlm.errors import DamagedError, UserError
from distlm.store.folder import MANIFEST, Folder
from distlm.store.manifests import FORMATS
from distlm.store.model_folder import StoredModel, StoredVocabulary

KIND = "data"
SPLITS = ("train", "valid", "test")
WORKSPACE = ".preparing"
"""`prepare` keeps its finished pieces in this subfolder until it has written the manifest."""

_MOST_REPEATS = 10_000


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
        self._shards = [_shards(*pair) for pair in zip(folders, self.manifests, strict=True)]
        self._skipped, self._skipped_counts = NO_RANGES, np.zeros((len(folders), 1), np.int64)
        """Training leaves out these ranges of tokens, which have these counts in each folder."""
        self.repeats = np.ones(len(folders))
        """An epoch passes so many times over each folder's training text."""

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

    def check_vocabulary(self, model: StoredModel, cure: str) -> None:
        if self.vocab_fingerprint != model.manifest["vocab_fingerprint"]:
            raise UserError(f"{self} has another vocabulary or tokenizer than {model.folder}; {cure}")
        if self.vocab_size != model.vocab_size:
            raise DamagedError(f"{self} is damaged: its vocab_size is wrong; restore it, or make it again")

    def counts(self) -> np.ndarray:
        counts = [load_counts(folder) for folder in self.folders]
        for folder, manifest, own in zip(self.folders, self.manifests, counts, strict=True):
            if manifest["vocab_size"] != len(own):
                cure = "restore it, or make it again"
                raise DamagedError(f"{folder} is damaged: its vocab_size is not its vocabulary's; {cure}")
        repeated = (counts - self._skipped_counts).cumsum(axis=1) * self.repeats[:, None]
        return np.diff(repeated.round().astype(np.int64).sum(axis=0), prepend=0)  # The total stays exact.

    def tokens(self, split: str) -> int:
        return int((self._epoch_tokens if split == "train" else self.held(split)).sum())

    def held(self, split: str) -> np.ndarray:
        """Return the tokens that each folder has for a split, before any are repeated."""
        stored = np.array([manifest["splits"][split]["tokens"] for manifest in self.manifests], np.int64)
        return stored - self._skipped_counts.sum(axis=1) if split == "train" else stored

    @property
    def _epoch_tokens(self) -> np.ndarray:
        return (self.held("train") * self.repeats).round().astype(np.int64)

    def weighted(self, weights: Sequence[float]) -> "Dataset":
        """Return the data with these shares of the examples. An epoch is the least that has all the text."""
        if not weights:
            return self
        if len(weights) != len(self.folders):
            raise UserError(
                f"train.weights needs one share for each data set, in order, but has {len(weights)} "
                f"for {len(self.folders)}"
            )
        if not (held := self.held("train")).all():
            raise UserError(f"{self.folders[held.argmin()]} has no training text for its share; leave it out")
        rates, found = np.divide(weights, max(weights)) / held, copy.copy(self)
        if rates.max() > _MOST_REPEATS * rates.min():
            raise UserError(
                f"train.weights would repeat {self.folders[rates.argmax()]} over {_MOST_REPEATS:,} times "
                f"in one pass over {self.folders[rates.argmin()]}; lower its share"
            )
        found.repeats = rates / rates.min()
        return found

    def verify(self) -> None:
        """Hash the shards that have no hash in their footers, so that workers need not each do so."""
        for manifest, own in zip(self.manifests, self._shards, strict=True):
            if not manifest["hashes_in_footers"]:
                self._joined([own], "train", "valid").verify()

    def without_copies(self) -> "Dataset":
        """Return the data less the training records that are copies of another folder's held-out records.

        This reads all the text, unless there is one folder, whose own copies `prepare` has dealt with.
        """
        if len(self.folders) == 1:
            return self
        words, ranges, start = Words(self.vocabulary().words), [], 0
        counts = np.zeros((len(self.folders), self.vocab_size), np.int64)
        for manifest, own, skipped in zip(self.manifests, self._shards, counts, strict=True):
            train = self._joined([own], "train")
            if not manifest["split"]["keep_copies"]:
                held_out = self._joined([rest for rest in self._shards if rest is not own], "valid", "test")
                ranges.append(start + find_copies(words, train, held_out, skipped))
            start += train.tokens
        if not counts.any():
            return self
        if counts.sum() == start:
            cure = "use one of them, or prepare them with split.keep_copies=true"
            raise UserError(f"every training record of {self} is a copy of a held-out one; {cure}")
        report_copies(int(counts[:, END].sum()))
        found = copy.copy(self)
        found._skipped, found._skipped_counts = np.concatenate(ranges), counts
        found.fingerprint = fingerprint([self.fingerprint, hashlib.sha256(found._skipped.data).hexdigest()])
        return found

    def _joined(self, folders: list[dict[str, list[Shard]]], *splits: str) -> Split:
        found = [shard for own in folders for split in splits for shard in own[split]]
        return Split(found, self.vocab_size, Reach(2))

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
        found = [shard for own in self._shards for shard in own[name]]
        skipped = self._skipped if name == "train" else NO_RANGES
        reach = reach if isinstance(reach, Reach) else Reach(reach)
        if self.has_trees:
            close = self.vocabulary().id_of(trees.CLOSE)
            split: Split = TreeSplit(found, self.vocab_size, reach.order, close, skipped)
        else:
            split = Split(found, self.vocab_size, reach, skipped)
        if name == "train" and self.repeats.max() > 1:
            split.repeat(self.held(name), self._epoch_tokens)
        return split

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


def _shards(folder: Folder, manifest: dict[str, Any]) -> dict[str, list[Shard]]:
    return {
        name: [
            Shard(folder / shard["file"], shard["tokens"], manifest["block_tokens"], shard["sha256"])
            for shard in split["shards"]
        ]
        for name, split in manifest["splits"].items()
    }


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
        "hashes_in_footers": True,
        "splits": {
            name: {key: sum(shard[key] for shard in entries) for key in ("records", "tokens", "oov")}
            | {"shards": entries}
            for name, entries in splits.items()
        },
    }


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
