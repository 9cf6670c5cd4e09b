"""The functions of the Python interface. They call what the commands call."""

import os
from collections.abc import Sequence
from typing import Any

from distlm.scoring.handle import Handle
from distlm.scoring.interface import Model
from distlm.store.folder import Folder

Place = str | os.PathLike[str]


def load(
    path: Place, *, fast: bool = False, share_unknown: bool = True, infer_unknown: bool = False
) -> Model:
    """Open a model folder, a run folder or an ARPA file, at a path or a URI.

    `fast` skips the normaliser of a network that was trained for that, and is approximate. Without
    `share_unknown`, each unknown word gets the whole probability of `<unk>`, as in `distlm eval`.
    With `infer_unknown`, a network guesses features for an unknown word, for the words that follow it.
    """
    return Model(Handle.to(Folder(path), fast, share_unknown, infer_unknown))


def prepare(
    inputs: Place | Sequence[Place],
    out: Place,
    *settings: str,
    valid: Place | None = None,
    test: Place | None = None,
) -> dict[str, Any]:
    """`distlm prepare`, with settings such as "vocab.min_count=3". Returns `vocab_size` and `splits`."""
    from distlm.commands import prepare as preparing
    from distlm.config.compose import Settings
    from distlm.config.schema import PrepareConfig

    config = Settings(PrepareConfig, settings).load()
    held_out = {name: os.fspath(path) for name, path in (("valid", valid), ("test", test)) if path}
    manifest = preparing.prepare(_paths(inputs), held_out, Folder.for_output(out), config).manifests[0]
    splits = {
        name: {key: split[key] for key in ("records", "tokens", "oov")}
        for name, split in manifest["splits"].items()
    }
    return {"vocab_size": manifest["vocab_size"], "splits": splits}


def train(data: Place | Sequence[Place], run: Place, *settings: str) -> dict[str, Any]:
    """`distlm train`, with settings such as "model=mlp9". Returns what `distlm status --json` prints."""
    from distlm.config.compose import Settings
    from distlm.config.schema import TrainConfig
    from distlm.experiments import run as driver

    literals: dict[str, str | list[str]] = {"data": _paths(data), "run": os.fspath(run)}
    return driver.train(Settings(TrainConfig, settings, literals=literals).load())


def _load_pyfunc(path: str) -> object:
    from distlm.scoring.served import ServedModel

    return ServedModel(Handle.to(Folder(path), fast=False, share_unknown=True).open())


def _paths(places: Place | Sequence[Place]) -> list[str]:
    return [os.fspath(each) for each in ([places] if isinstance(places, str | os.PathLike) else places)]
