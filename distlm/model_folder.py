"""A model folder of any family holds tensors, a vocabulary, and the manifest that commits them.

A checkpoint is a model folder with more tensors and a `training` section.
"""

import hashlib
import json
import posixpath
from collections import defaultdict
from typing import Any, Self

import numpy as np

from distlm.corpus.dataset import Dataset
from distlm.corpus.vocabulary import StoredVocabulary, Vocabulary, load_counts
from distlm.errors import DamagedError, UserError
from distlm.store.folder import FORMATS, MANIFEST, Folder
from distlm.store.tensors import Piece, map_piece, verified_content, write_arrays

KIND = "model"
BEST, CHECKPOINTS = "best", "checkpoints"
NEURAL, NGRAM, MIXTURE = "neural", "ngram", "mixture"

_TRAINING = "training"


class StoredModel:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = folder.manifest(KIND)
        if self.manifest.pop("sha256", None) != _checksum(self.manifest):
            raise DamagedError(f"{folder / MANIFEST} is damaged: its checksum does not match")
        self.family: str = self.manifest["family"]
        self.vocab_size: int = self.manifest["vocab_size"]

    @classmethod
    def find(cls, folder: Folder) -> Self:
        """Open a model folder. For a run, take its best weights, or else its latest checkpoint."""
        if not folder.exists():
            raise UserError(f"{folder} does not exist; check the path")
        if not folder.is_file(MANIFEST):
            raise UserError(f"{folder} is neither a model folder nor a run folder: it has no {MANIFEST}")
        if (kind := folder.kind()) == "sweep":
            raise UserError(f"{folder} is a sweep; give one of the runs in it, or use distlm report")
        if kind != "run":
            return cls(folder)
        if folder.is_file(f"{BEST}/{MANIFEST}"):
            return cls(folder / BEST)
        if names := committed_checkpoints(folder):
            return cls(folder / CHECKPOINTS / names[0])
        raise UserError(f"{folder} has saved no weights yet; wait for its first checkpoint")

    def arrays(self, checks_large: bool = True) -> dict[str, np.ndarray]:
        """Return every tensor of a family other than networks. One that is a single piece is mapped."""
        pieces = defaultdict(list)
        for piece in sorted(self.manifest["pieces"], key=lambda piece: piece["start"]):
            pieces[piece["tensor"]].append(piece)
        parts = {
            name: [map_piece(self.folder, each, checks_large) for each in own] for name, own in pieces.items()
        }
        return {name: own[0] if len(own) == 1 else np.concatenate(own) for name, own in parts.items()}

    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder, self.manifest)

    def counts(self) -> np.ndarray:
        return load_counts(self.folder)

    def check_vocabulary(self, data: Dataset, cure: str) -> None:
        if data.vocab_fingerprint != self.manifest["vocab_fingerprint"]:
            raise UserError(f"{data} has another vocabulary or tokenizer than {self.folder}; {cure}")

    def copy_to(self, folder: Folder, replaced: dict[str, np.ndarray] | None = None) -> None:
        """Copy the model without what only training needs, and with new values for any `replaced` tensors."""
        pieces = write_arrays(folder, replaced or {})
        for piece in self.manifest["pieces"]:
            if not piece["tensor"].startswith(f"{_TRAINING}.") and piece["tensor"] not in (replaced or ()):
                pieces.append(piece | {"file": posixpath.basename(piece["file"])})
                folder.put(pieces[-1]["file"], verified_content(self.folder, piece))
        sections = {key: value for key, value in self.manifest.items() if key not in (_TRAINING, "pieces")}
        commit_model(folder, self.vocabulary().stored(), pieces, **sections)


def commit_model(folder: Folder, vocabulary: StoredVocabulary, pieces: list[Piece], **sections: Any) -> None:
    """Write the vocabulary and the manifest for stored pieces. `sections` needs `family` and `model`."""
    folder.put_all(vocabulary.files)
    manifest = {"kind": KIND, "format": FORMATS[KIND], **sections, **vocabulary.description, "pieces": pieces}
    folder.put_json(MANIFEST, manifest | {"sha256": _checksum(manifest)})


def new_model_folder(location: str) -> Folder:
    folder = Folder.for_output(location)
    if folder.exists(MANIFEST):
        raise UserError(f"{folder} already has a {MANIFEST}; delete the folder, or choose another --out")
    return folder


def committed_checkpoints(run: Folder) -> list[str]:
    """Return the names of a run's complete checkpoints, newest first."""
    folder = run / CHECKPOINTS
    return [name for name in reversed(folder.names()) if folder.is_file(f"{name}/{MANIFEST}")]


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
