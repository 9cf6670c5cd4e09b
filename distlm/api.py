"""The Python interface: `load`, and `prepare` and `train`, which do what those commands do."""

import gc
import os
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from distlm.config.schema import DEVICES, PrepareConfig, TrainConfig
from distlm.environment import random_state_kept
from distlm.errors import UserError
from distlm.scoring.handle import Handle
from distlm.scoring.interface import Model
from distlm.scoring.states import State as State
from distlm.store.folder import Folder

Location = str | os.PathLike[str]

with random_state_kept():
    import_module("rich.style")  # Its import draws a number.


def load(
    path: Location,
    *,
    fast: bool | None = None,
    share_unknown: bool = True,
    infer_unknown: bool = False,
    device: str = "cpu",
) -> Model:
    """Open a model folder, a run folder or an ARPA file, at a path or a URI.

    `fast` skips the normaliser of a network that was trained for that, and is approximate. By default only
    one of `recipe=fast` does so. Without
    `share_unknown`, each unknown word gets the whole probability of `<unk>`, as in `distlm eval`.
    With `infer_unknown`, a network guesses features for an unknown word, for the words that follow it.
    With `device="cuda"`, networks run on a GPU.
    """
    if device not in DEVICES:
        raise UserError(f"device={device!r} is not allowed; give 'cpu' or 'cuda'")
    return Model(Handle.to(Folder(path), fast, share_unknown, infer_unknown, device))


def prepare(
    inputs: Location | Sequence[Location],
    out: Location,
    *settings: str,
    valid: Location | None = None,
    test: Location | None = None,
) -> dict[str, Any]:
    """Run `distlm prepare` with settings such as "vocab.min_count=3". Return `vocab_size` and `splits`."""
    from distlm.config.compose import Settings
    from distlm.tools.prepare import prepare

    held_out = {name: os.fspath(path) for name, path in (("valid", valid), ("test", test)) if path}
    prepared = prepare(_paths(inputs), held_out, os.fspath(out), Settings(PrepareConfig, settings))
    manifest = prepared.data.manifests[0]
    splits = {
        name: {key: split[key] for key in ("records", "tokens", "oov")}
        for name, split in manifest["splits"].items()
    }
    return {"vocab_size": manifest["vocab_size"], "splits": splits}


def train(data: Location | Sequence[Location], run: Location, *settings: str) -> dict[str, Any]:
    """Run `distlm train` with settings such as "model=mlp9". Return what `distlm status --json` prints."""
    from distlm.config.compose import Settings
    from distlm.training.request import fill_in, slowness_of_workers
    from distlm.training.run import train_run

    literals: dict[str, str | list[str]] = {"data": _paths(data), "run": os.fspath(run)}
    try:
        started, given = time.monotonic(), Settings(TrainConfig, settings, literals=literals)
        return train_run(fill_in(given, slowness=slowness_of_workers), started)
    finally:
        gc.collect()  # A worker in this process has reference cycles, which hold its weights and threads.


def _load_pyfunc(path: str) -> object:
    from distlm.tools.served import ServedModel

    return ServedModel(Handle.to(Folder(path), fast=False, share_unknown=True).open())


def _paths(paths: Location | Sequence[Location]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
