"""A model folder of any family holds tensors, a vocabulary, and the manifest that commits them.

A checkpoint is a model folder with more tensors and a `training` section.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from distlm.errors import DamagedError, UserError
from distlm.store.folder import MANIFEST, Folder
from distlm.store.manifests import FORMATS, checksum
from distlm.store.tensors import Piece, map_piece, verified_content, write_arrays

KIND = "model"
BEST, CHECKPOINTS = "best", "checkpoints"
NEURAL, NGRAM, MIXTURE = "neural", "ngram", "mixture"
COUNTING = ".counting"
"""`ngram` keeps its finished pieces in this subfolder until it has written the manifest."""
IN_MLFLOW = "data/model"
"""An MLflow model holds its model folder here."""

_TRAINING = "training"

Result = TypeVar("Result")


class StoredVocabulary(NamedTuple):
    """A stored vocabulary consists of entries in a manifest, and of files beside it."""

    description: dict[str, Any]
    files: dict[str, bytes]


class StoredModel:
    def __init__(self, folder: Folder, manifest: dict[str, Any] | None = None) -> None:
        """`manifest` is that of another `StoredModel` of this folder, which may have changed since."""
        self.folder, self.manifest = folder, manifest or folder.manifest(KIND)
        self.family: str = self.manifest["family"]
        self.vocab_size: int = self.manifest["vocab_size"]

    @classmethod
    def find(cls, folder: Folder) -> Self:
        """Open a model folder. For a run, take its best weights, or else its latest checkpoint."""
        if not folder.exists():
            raise UserError(f"{folder} does not exist; check the path")
        if not folder.is_file(MANIFEST):
            if folder.is_file(f"{IN_MLFLOW}/{MANIFEST}") and folder.is_file("MLmodel"):
                return cls(folder / IN_MLFLOW)
            if folder.exists(COUNTING):
                raise UserError(f"{folder} is not finished; let `distlm ngram` end, or run it again")
            raise UserError(f"{folder} is neither a model folder nor a run folder: it has no {MANIFEST}")
        if (kind := folder.kind()) == "sweep":
            raise UserError(f"{folder} is a sweep; give one of the runs in it, or use distlm report")
        if kind != "run":
            return cls(folder)
        while not folder.is_file(f"{BEST}/{MANIFEST}"):
            listed = (folder / CHECKPOINTS).names()
            for name in committed_checkpoints(folder):
                with suppress(FileNotFoundError):  # The run may have deleted it since.
                    return cls(folder / CHECKPOINTS / name)
            if (folder / CHECKPOINTS).names() == listed:
                raise UserError(f"{folder} has saved no weights yet; wait for its first checkpoint")
        return cls(folder / BEST)

    @classmethod
    def read_whole(cls, place: Folder, read: Callable[[Self], Result]) -> Result:
        """Find a model and call `read`, which must read all that it needs of it, and may be called again.

        A run deletes weights once it has committed newer ones, and never reuses their files' names. So a
        read that succeeds is of one model, and one that a save has overtaken starts again on the new model.
        """
        stored = cls.find(place)
        while True:
            try:
                return read(stored)
            except DamagedError:
                before, stored = stored, cls.find(place)
                if stored.manifest == before.manifest:
                    raise

    def arrays(self) -> dict[str, np.ndarray]:
        """Return every tensor of a family other than networks. One that is a single piece is mapped."""
        pieces = defaultdict(list)
        for piece in sorted(self.manifest["pieces"], key=lambda piece: piece["start"]):
            pieces[piece["tensor"]].append(piece)
        parts = {name: [map_piece(self.folder, each) for each in own] for name, own in pieces.items()}
        return {name: own[0] if len(own) == 1 else np.concatenate(own) for name, own in parts.items()}

    def copy_to(
        self, folder: Folder, vocabulary: StoredVocabulary, replaced: dict[str, np.ndarray] | None = None
    ) -> None:
        """Copy the model without what only training needs, and with new values for any `replaced` tensors."""
        pieces = write_arrays(folder, replaced or {})
        for piece in self.manifest["pieces"]:
            if not piece["tensor"].startswith(f"{_TRAINING}.") and piece["tensor"] not in (replaced or ()):
                pieces.append(piece | {"file": posixpath.basename(piece["file"])})
                folder.put(pieces[-1]["file"], verified_content(self.folder, piece))
        sections = {key: value for key, value in self.manifest.items() if key not in (_TRAINING, "pieces")}
        commit_model(folder, vocabulary, pieces, **sections)


def commit_model(folder: Folder, vocabulary: StoredVocabulary, pieces: list[Piece], **sections: Any) -> None:
    """Write the vocabulary and the manifest for stored pieces. `sections` needs `family` and `model`."""
    folder.put_all(vocabulary.files)
    manifest = {"kind": KIND, "format": FORMATS[KIND], **sections, **vocabulary.description, "pieces": pieces}
    folder.put_json(MANIFEST, manifest | {"sha256": checksum(manifest)})


def new_model_folder(location: str) -> Folder:
    folder = Folder.for_output(location)
    if folder.exists(MANIFEST):
        raise UserError(f"{folder} already has a {MANIFEST}; delete the folder, or choose another --out")
    return folder


def committed_checkpoints(run: Folder) -> list[str]:
    """Return the names of a run's complete checkpoints, newest first."""
    folder = run / CHECKPOINTS
    return [name for name in reversed(folder.names()) if folder.is_file(f"{name}/{MANIFEST}")]
