"""A run folder keeps what `eval` and `report` have measured of its weights, in a file for each text."""

import json
import re
from contextlib import suppress
from typing import Any

from distlm.data.dataset import Dataset
from distlm.errors import DistlmError
from distlm.store.folder import Folder
from distlm.store.run_folder import EVALUATIONS

_LONGEST_NAME = 55  # Even at four bytes a letter, this makes a valid name for a file.


def text_of(data: Dataset, split: str) -> str | None:
    """Identify a split's text whatever its tokens are, if the data has a fingerprint of it."""
    parts = [manifest["splits"][split].get("text_fingerprint") for manifest in data.manifests]
    return " ".join(parts) if all(parts) else None


def about_split(data: Dataset, split: str) -> dict[str, Any]:
    """Return what a kept result says of the split that it was measured on."""
    text = text_of(data, split)
    return {"held_out_fingerprint": data.held_out_fingerprint, "split": split, "text_fingerprint": text}


def record_evaluation(run: Folder, text: str, step: int, result: dict[str, Any]) -> bool:
    """Keep a result for the weights of a step. Return False if the folder is read-only."""
    name = re.sub(r"[\W_]+", "_", text).strip("_")[-_LONGEST_NAME:]
    with suppress(OSError, DistlmError):
        (run / EVALUATIONS).put_json(f"{name}.json", {"name": name, "step": step, **result}, durable=False)
        return True
    return False


def read_evaluations(run: Folder) -> list[dict[str, Any]]:
    """Return the results. Each has a `name` and a `step`, and the keys of `eval --json`."""
    folder, found = run / EVALUATIONS, []
    for name in folder.names() if folder.is_folder() else ():
        with suppress(FileNotFoundError, ValueError):  # It may be a draft, or torn by a power cut.
            found += [json.loads(folder.get(name))] if name.endswith(".json") else []
    return found
