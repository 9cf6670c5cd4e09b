"""The Python interface calls the same functions of `distlm.commands` as the command line does."""

import gc
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from distlm.commands.paths import find_model
from distlm.config.schema import PrepareConfig, TrainConfig
from distlm.environment import random_state_kept
from distlm.scoring.interface import Model
from distlm.scoring.states import State as State

Location = str | os.PathLike[str]

with random_state_kept():
    import_module("rich.style")  # Its import draws a number.


def load(
    path: Location, *, fast: bool = False, share_unknown: bool = True, infer_unknown: bool = False
) -> Model:
    """Open a model folder, a run folder or an ARPA file, at a path or a URI.

    `fast` skips the normaliser of a network that was trained for that, and is approximate. Without
    `share_unknown`, each unknown word gets the whole probability of `<unk>`, as in `distlm eval`.
    With `infer_unknown`, a network guesses features for an unknown word, for the words that follow it.
    """
    return Model(find_model(path, fast, share_unknown, infer_unknown))


def prepare(
    inputs: Location | Sequence[Location],
    out: Location,
    *settings: str,
    valid: Location | None = None,
    test: Location | None = None,
) -> dict[str, Any]:
    """Run `distlm prepare` with settings such as "vocab.min_count=3". Return `vocab_size` and `splits`."""
    from distlm.commands import prepare as command
    from distlm.config.compose import Settings

    held_out = {name: os.fspath(path) for name, path in (("valid", valid), ("test", test)) if path}
    manifest = command.prepare(
        _paths(inputs), held_out, os.fspath(out), Settings(PrepareConfig, settings)
    ).data.manifests[0]
    splits = {
        name: {key: split[key] for key in ("records", "tokens", "oov")}
        for name, split in manifest["splits"].items()
    }
    return {"vocab_size": manifest["vocab_size"], "splits": splits}


def train(data: Location | Sequence[Location], run: Location, *settings: str) -> dict[str, Any]:
    """Run `distlm train` with settings such as "model=mlp9". Return what `distlm status --json` prints."""
    from distlm.commands import train as command
    from distlm.config.compose import Settings
    from distlm.training.request import fill_in

    literals: dict[str, str | list[str]] = {"data": _paths(data), "run": os.fspath(run)}
    try:
        return command.train(fill_in(Settings(TrainConfig, settings, literals=literals))).status
    finally:
        gc.collect()  # A worker in this process has reference cycles, which hold its weights and threads.


def _load_pyfunc(path: str) -> object:
    from distlm.tools.served import ServedModel

    return ServedModel(find_model(path).open())


def _paths(paths: Location | Sequence[Location]) -> list[str]:
    return [os.fspath(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
