"""A handle stands for a scorer when it is sent to another process, which then loads the model once.

Users' pickles name this module, `Handle` and its fields, so none of them may be renamed.
"""

import os
import uuid
from collections import deque
from dataclasses import dataclass, field
from typing import Self
from weakref import WeakValueDictionary

from distlm.corpus.dataset import fingerprint
from distlm.errors import UserError
from distlm.model_folder import StoredModel
from distlm.scoring.loading import exactly, open_model, quickly, require_left_to_right
from distlm.scoring.mixture import networks_in
from distlm.scoring.scorer import Scorer
from distlm.store.folder import Folder

_open = WeakValueDictionary["Handle", Scorer]()
_kept = deque[Scorer](maxlen=16)
"""This keeps a worker's models loaded between its tasks, when nothing else refers to them."""


@dataclass(frozen=True)
class Handle:
    location: str
    version: str
    """This is a fingerprint of the stored model, which reveals a later change."""
    fast: bool = False
    share_unknown: bool = True
    infer_unknown: bool = False
    serial: str = field(default_factory=lambda: uuid.uuid4().hex)
    """This makes a new handle read the model again, while copies of a handle share one model."""
    maker: int = field(default_factory=os.getpid)

    @classmethod
    def to(cls, place: Folder, fast: bool, share_unknown: bool, infer_unknown: bool = False) -> Self:
        return cls(place.location, _version(place), fast, share_unknown, infer_unknown)

    def open(self) -> Scorer:
        if (scorer := _open.get(self)) is None:
            scorer = _open[self] = _read(self)
            if os.getpid() != self.maker:
                _kept.append(scorer)
        return scorer


def _read(handle: Handle) -> Scorer:
    place = Folder(handle.location)
    model = open_model(place, run=quickly if handle.fast else exactly, checks_large=False)
    require_left_to_right(model, place)
    if _version(place) != handle.version:
        raise UserError(f"{place} has changed since it was first read; use a copy from `distlm export`")
    if handle.fast and not any(networks_in(model)):
        raise UserError(f"{place} is an n-gram model, and fast scoring is for networks; score it exactly")
    if handle.infer_unknown and not any(networks_in(model)):
        raise UserError(f"{place} is an n-gram model, which cannot infer a word's features; give a network")
    return Scorer(model, handle.share_unknown, handle.infer_unknown)


def _version(place: Folder) -> str:
    if (entry := place.entry()) and not entry.is_folder:
        return fingerprint([entry.size, entry.modified])
    return fingerprint(StoredModel.find(place).manifest)
