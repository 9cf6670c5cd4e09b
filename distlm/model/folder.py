"""The model folder: weights, vocabulary, and the manifest that commits them.

A checkpoint is a model folder with more tensors and a `training` section.
"""

import hashlib
import json
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from distlm.config.schema import ModelConfig
from distlm.corpus.dataset import Dataset
from distlm.corpus.vocabulary import StoredVocabulary, Vocabulary
from distlm.errors import DamagedError, UserError
from distlm.model.tensors import Piece, read_rows
from distlm.storage import MANIFEST, Folder

KIND, FORMAT = "model", 1
BEST, CHECKPOINTS = "best", "checkpoints"


class StoredModel:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = folder.manifest(KIND, FORMAT)
        if self.manifest.pop("sha256", None) != _checksum(self.manifest):
            raise DamagedError(f"{folder / MANIFEST} is damaged: its checksum does not match")
        self.config = ModelConfig(**self.manifest["model"])
        self.vocab_size: int = self.manifest["vocab_size"]

    def read_into(self, name: str, rows: range, out: Tensor) -> Tensor:
        return read_rows(self.folder, self.manifest["pieces"], name, rows, out)

    def read(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.read_into(name, range(shape[0]), torch.empty(shape, dtype=dtype))

    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder, self.manifest)

    def check_vocabulary(self, data: Dataset, cure: str) -> None:
        if data.vocab_fingerprint != self.manifest["vocab_fingerprint"]:
            raise UserError(f"{data} has another vocabulary or tokenizer than {self.folder}; {cure}")


def commit_model(
    folder: Folder, config: ModelConfig, vocabulary: StoredVocabulary, pieces: list[Piece], **sections: Any
) -> None:
    """Make pieces that are already stored into a model."""
    folder.put_all(vocabulary.files)
    manifest = {
        "kind": KIND,
        "format": FORMAT,
        "family": "neural",
        "model": asdict(config),
        **vocabulary.description,
        **sections,
        "pieces": pieces,
    }
    folder.put_json(MANIFEST, manifest | {"sha256": _checksum(manifest)})


def committed_checkpoints(run: Folder) -> list[str]:
    """The names of a run's checkpoints, newest first."""
    folder = run / CHECKPOINTS
    return [name for name in reversed(folder.names()) if folder.is_file(f"{name}/{MANIFEST}")]


def find_model(folder: Folder) -> StoredModel:
    """The model in a model folder, or a run's best weights, or its latest until there is a best."""
    if not folder.exists():
        raise UserError(f"{folder} does not exist; give a model folder or a run folder")
    if not folder.is_file(MANIFEST):
        raise UserError(f"{folder} is neither a model folder nor a run folder: it has no {MANIFEST}")
    if folder.kind() != "run":
        return StoredModel(folder)
    if folder.is_file(f"{BEST}/{MANIFEST}"):
        return StoredModel(folder / BEST)
    if names := committed_checkpoints(folder):
        return StoredModel(folder / CHECKPOINTS / names[0])
    raise UserError(f"{folder} has saved no weights yet; wait for its first checkpoint")


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
