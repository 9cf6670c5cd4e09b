"""Bring a manifest of an earlier format up to today's, by spelling out what that format assumed.

The values here are facts about stored files. They must not follow the defaults, which are free to change.
"""

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import yaml

from distlm.tables import dotted

if TYPE_CHECKING:
    from distlm.store.folder import Folder

_MODEL = {"encoder": None, "window": 4, "averages": 3, "cross_records": False}
_TRAINING = {
    **dotted({"model": _MODEL}),
    "softmax.context_words": 0,
    "train.span": 1,
    "train.word_dropout": 0.0,
    "train.tokens": None,
    "train.budget": None,
}
_RUN_NOTES: dict[str, Any] = {"data": [], "recipe": None, "choices": [], "measured": None, "changes": []}


def upgrade(manifest: dict[str, Any], folder: "Folder") -> dict[str, Any]:
    """Add what the manifest's format left unsaid. One that is malformed is left for the schema to refuse."""
    match manifest:
        case {"kind": "model", "format": 1 | 2, "family": "neural", "model": dict(model)}:
            softmax = {
                "name": manifest.get("softmax"),
                "normalizer_penalty": manifest.get("normalizer_penalty"),
            }
            known = {"model": _MODEL | model, "softmax": softmax}
            return {"reading": {}, "settings": dotted(known)} | manifest | {"model": known["model"]}
        case {"kind": "model", "format": 1 | 2}:
            return {"reading": {}} | manifest
        case {"kind": "data", "format": 1}:
            return {"reading": {}, "split": {"keep_copies": False}, "hashes_in_footers": False} | manifest
        case {"kind": "run", "format": 1, "settings": dict(), "parallel": dict(), "epochs": int() | float()}:
            return _RUN_NOTES | manifest | {"settings": _run_settings(manifest, folder)}
        case {"kind": "sweep", "format": 1, "points": dict(points)} if {*map(type, points.values())} <= {
            dict
        }:
            return manifest | {
                "points": {name: _TRAINING | {"recipe": None} | points[name] for name in points}
            }
    return manifest


def _run_settings(manifest: dict[str, Any], run: "Folder") -> dict[str, Any]:
    """Format 1 lists only the settings that decide the result, and leaves the others to `config.yaml`."""
    others: dict[str, Any] = {"train.epochs": math.ceil(min(2**53, manifest["epochs"]))}
    with suppress(FileNotFoundError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        config = yaml.safe_load(run.get("config.yaml"))
        others = {"tracking.tags": config["tracking"].pop("tags")} | dotted(config)
    asked = dotted({"parallel": manifest["parallel"]}) | {"train.tokens": manifest.get("tokens")}
    return _TRAINING | others | dict(manifest["settings"]) | asked
