"""A scorer that travels between processes as its place, so that each process loads it once."""

import uuid
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from distlm.corpus.dataset import fingerprint
from distlm.errors import UserError
from distlm.model.folder import StoredModel
from distlm.scoring.loading import exactly, networks_in, open_model, quickly
from distlm.scoring.scorer import Scorer
from distlm.storage import Folder


@dataclass(frozen=True)
class Handle:
    location: str
    version: str
    """Of what was stored there."""
    fast: bool = False
    share_unknown: bool = True
    serial: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A new handle reads the model anew. Its copies do not."""

    @classmethod
    def to(cls, place: Folder, fast: bool, share_unknown: bool) -> Self:
        return cls(place.location, _version(place), fast, share_unknown)

    def open(self) -> Scorer:
        return _opened(self)


@lru_cache(maxsize=2)
def _opened(handle: Handle) -> Scorer:
    place = Folder(handle.location)
    model = open_model(place, run=quickly if handle.fast else exactly)
    if _version(place) != handle.version:
        raise UserError(f"{place} has changed since it was first read; use a copy from `distlm export`")
    if handle.fast and not any(networks_in(model)):
        raise UserError(f"{place} is an n-gram model, and fast scoring is for networks; score it exactly")
    return Scorer(model, handle.share_unknown)


def _version(place: Folder) -> str:
    if (entry := place.entry()) and not entry.is_folder:
        return fingerprint([entry.size, entry.modified])
    return fingerprint(StoredModel.find(place).manifest)
