"""A handle stands for a scorer when it is sent to another process, which then loads the model once.

Users' pickles name this module, `Handle` and its fields, so none of them may be renamed.
"""

import os
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

from distlm.data.dataset import fingerprint
from distlm.errors import UserError
from distlm.scoring.loading import as_meant, copy_model, exactly, quickly, read_model, require_left_to_right
from distlm.scoring.mixture import networks_in
from distlm.scoring.scorer import Scorer
from distlm.store import run_folder
from distlm.store.folder import Folder
from distlm.store.model_folder import BEST

_open = WeakValueDictionary["Handle", Scorer]()
_kept = deque[Scorer](maxlen=16)
"""This keeps a worker's models loaded between its tasks, when nothing else refers to them."""


@dataclass(frozen=True)
class Handle:
    location: str
    version: str
    """This is a fingerprint of the stored model, which reveals a later change."""
    fast: bool | None = False
    share_unknown: bool = True
    infer_unknown: bool = False
    serial: str = field(default_factory=lambda: uuid.uuid4().hex)
    """This makes a new handle read the model again, while copies of a handle share one model."""
    maker: int = field(default_factory=os.getpid)
    device: str = "cpu"

    @classmethod
    def to(
        cls,
        place: Folder,
        fast: bool | None,
        share_unknown: bool,
        infer_unknown: bool = False,
        device: str = "cpu",
    ) -> Self:
        """Load the model, and keep it with the handle. A run's version is known only once it is read.

        If `fast` is None, the model decides.
        """
        handle = cls(place.location, "", fast, share_unknown, infer_unknown, device=device)
        scorer, version = handle._read(place)
        handle = replace(handle, version=version)
        vars(handle)["_scorer"] = _open[replace(handle)] = scorer  # A key must not keep its value alive.
        return handle

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)

    def open(self) -> Scorer:
        if (scorer := _open.get(self)) is None:
            place = Folder(self.location)
            scorer, version = self._read(place)
            if version != self.version:
                raise UserError(
                    f"{place} has changed since it was first read; use a copy from `distlm export`"
                )
            _open[self] = scorer
            if os.getpid() != self.maker:
                _kept.append(scorer)
        return scorer

    @property
    def is_approximate(self) -> bool:
        return any(hasattr(each, "is_approximate") for each in networks_in(self.open().model))

    @contextmanager
    def held_in(self, out: Folder, name: str = "model") -> Iterator["Handle"]:
        """Yield a handle that other processes can open later. A running run's model is copied into `out`."""
        run = Folder(self.location.rstrip("/").removesuffix(f"/{BEST}"))
        is_run = run.is_folder() and run.kind() == run_folder.KIND
        out.delete(copy := f".scoring-{name}")  # A call that was killed may have left it.
        if not is_run or run_folder.read_status(run)["state"] != "running":
            yield self
            return
        is_new = not out.exists()
        try:
            copy_model(Folder(self.location), out / copy)
            yield self.to(out / copy, self.fast, self.share_unknown, self.infer_unknown, self.device)
        finally:
            out.delete("" if is_new and out.names() == [copy] else copy)

    def _read(self, place: Folder) -> tuple[Scorer, str]:
        """Return a scorer, and the version of the model that it holds."""
        entry = place.entry()
        run = partial(
            as_meant if self.fast is None else quickly if self.fast else exactly, device=self.device
        )
        model, stored = read_model(place, lambda *found: found, run=run)
        require_left_to_right(model, place)
        if self.fast and not any(networks_in(model)):
            raise UserError(f"{place} is an n-gram model, and fast scoring is for networks; score it exactly")
        if self.infer_unknown and not any(networks_in(model)):
            raise UserError(
                f"{place} is an n-gram model, which cannot infer a word's features; give a network"
            )
        stamp = entry and [entry.size, entry.modified]
        version = stored.manifest["sha256"][:16] if stored else fingerprint(stamp)
        return Scorer(model, self.share_unknown, self.infer_unknown), version
