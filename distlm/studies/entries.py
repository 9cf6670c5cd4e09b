"""An entry is a run or a stored model in a report. It knows its settings, its costs and its perplexities."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from distlm.config.compose import AUTOMATIC
from distlm.config.schema import TrainConfig, as_typed, with_values
from distlm.data.dataset import Dataset
from distlm.data.vocabulary import load_counts
from distlm.errors import UserError
from distlm.model.network import Size
from distlm.planning.recipe import chosen_keys
from distlm.scoring.evaluation import (
    about_split,
    evaluate_split,
    find_data,
    read_evaluations,
    record_evaluation,
)
from distlm.scoring.loading import read_model
from distlm.scoring.models import StorableModel
from distlm.store import run_folder
from distlm.store.folder import Folder
from distlm.store.model_folder import KIND, StoredModel
from distlm.tables import Row, dotted
from distlm.training.identity import asked_settings, fixed_settings

HELD_OUT = "valid", "test"
FIGURES = "perplexity", "perplexity_alone", "bits_per_byte"

_IGNORED = ("seed", "run", "data", "tracking.", "ray.", "checkpoint.", "train.max_", "train.log_every")
_SCORED_ROWS, _FEWEST_TOKENS, _MOST_TOKENS = 10**10, 20_000, 250_000

log = logging.getLogger(__name__)


def scored_tokens(data: Dataset, split: str) -> int:
    """Return how many tokens of a split a report scores. It takes the same ones for every model."""
    return min(data.tokens(split), max(min(_SCORED_ROWS // data.vocab_size, _MOST_TOKENS), _FEWEST_TOKENS))


def _open(place: Folder, data: Dataset) -> tuple[StorableModel, StoredModel | None]:
    return read_model(place, lambda *found: found, data, "report it with other runs, or another --data")


def _score(model: StorableModel, data: Dataset, split: str) -> dict[str, Any]:
    return asdict(evaluate_split(model, model.reach, data, split, scored_tokens(data, split)))


def _as_row(results: dict[str, dict[str, Any]]) -> Row:
    """Name the figures of each split's result after that split."""
    return {
        f"{split}_{figure}": result[figure]
        for split, result in results.items()
        for figure in FIGURES
        if result.get(figure) is not None
    }


class ModelEntry:
    """This is a model folder of any family, or an ARPA file, which fits any vocabulary."""

    def __init__(self, place: Folder) -> None:
        self.place, self.name = place, str(place)
        self._manifest = {} if place.is_file() else StoredModel(place).manifest
        self.family = self._manifest.get("family", "ngram")

    def fits(self, data: Dataset) -> bool:
        return self._manifest.get("vocab_fingerprint", data.vocab_fingerprint) == data.vocab_fingerprint

    def row(self, data: Dataset) -> Row:
        log.info("scoring %s", self.name)
        (model, _), splits = _open(self.place, data), filter(data.tokens, HELD_OUT)
        figures = _as_row({split: _score(model, data, split) for split in splits})
        about = {"vocab_size": data.vocab_size, "cross_records": model.reach.crosses}
        return {"model": self.name, "family": self.family, **about, **figures, "folders": self.name}


class RunEntry:
    def __init__(self, folder: Folder, given: Dataset | None) -> None:
        """`given` stands in for the run's data if that has moved."""
        self._folder, self.name = folder, str(folder)
        manifest, status = folder.manifest(run_folder.KIND), run_folder.read_status(folder)
        asked, known = asked_settings(folder), dotted(asdict(TrainConfig()))
        self.settings = {
            key: as_typed(value) if isinstance(value, list) else value
            for key, value in asked.items()
            if not key.startswith(_IGNORED)
        }
        self.chosen = {choice["key"] for choice in manifest["choices"]}
        self._is_automatic = manifest["recipe"] in AUTOMATIC
        if asked["train.budget"]:  # It ends the run, and the column of tokens says where.
            del self.settings["train.tokens"]
        self._config = with_values(TrainConfig(), {key: asked[key] for key in known})
        self.state, self.vocab_size = status["state"], manifest["vocab_size"]
        self.crosses = self._config.model.cross_records
        self.data_name = " with ".join(self._config.data_paths)
        self.data_fingerprint = manifest["data_fingerprint"]
        self.corpus_tokens = manifest.get("derived", {}).get("data.tokens")
        self.data = find_data(folder, given)
        stored_task = manifest.get("held_out_fingerprint", self.data_fingerprint)
        self.task: str = self.data.held_out_fingerprint if self.data else stored_task
        """Runs with the same task have the same vocabulary and held-out text."""

        rows, _ = run_folder.read_metrics(folder)
        self.scores = {row["step"]: row["valid_perplexity"] for row in rows if "valid_perplexity" in row}
        rows = [row for row in rows if "loss" in row]
        self.losses = [row["loss"] for row in rows]
        self.progress = np.array(
            [(0, 0, 0), *((row["step"], row["tokens"], row["train_seconds"]) for row in rows)]
        )
        _, self.tokens, self.seconds = self.progress[-1].tolist()
        layout = status["layout"] or {}
        cores = np.prod([layout.get(key, 1) for key in ("vocab", "data", "threads")])
        self.core_seconds = float(rows[-1].get("core_seconds", self.seconds * cores)) if rows else 0.0

    def size(self) -> Row:
        """Count the parameters and the operations, unless the run's layers are not in this distlm."""
        with suppress(UserError):
            counts = load_counts(StoredModel.find(self._folder).folder)
            size = Size(self._config, counts)
            sizes = {"parameters": size.parameters, "network_parameters": size.network_parameters}
            return sizes | {"operations": size.operations * self.tokens}
        return {}

    def overrides(self) -> list[str]:
        """Return the settings that would train such a network again, without a length."""
        defaults, open_keys = fixed_settings(TrainConfig()), chosen_keys() if self._is_automatic else set()
        given = [
            f"{key}={as_typed(value)}"
            for key, value in fixed_settings(self._config).items()
            if key not in {*self.chosen, "seed"} and (value != defaults[key] or key in open_keys)
        ]
        return given if self._is_automatic else ["model=default", *given]

    def figures(self, data: Dataset | None) -> Row:
        """Score the best weights on held-out text, once. Without the data, give the logged validation."""
        best = min(self.scores.values(), default=None)
        logged = _as_row({"valid": {"perplexity": best, "perplexity_alone": None if self.crosses else best}})
        try:
            step = StoredModel.find(self._folder).manifest["step"]
        except UserError:  # The run has no weights.
            return logged
        return logged | _as_row(self._held_out(data, step)) if data else logged

    def _held_out(self, data: Dataset, step: int) -> dict[str, dict[str, Any]]:
        """Return each split's result under one set of weights, which are those of `step` or later."""
        splits, found = list(filter(data.tokens, HELD_OUT)), self._recorded(data, step)
        if len(found) == len(splits):
            return found
        model, stored = _open(self._folder, data)
        assert stored
        step = stored.manifest["step"]  # A run that is still training may have saved again.
        found = self._recorded(data, step)
        for split in (each for each in splits if each not in found):
            log.info("scoring %s on the %s split", self.name, split)
            found[split] = _score(model, data, split) | about_split(data, split)
            is_sample = found[split]["tokens"] < data.tokens(split)
            record_evaluation(self._folder, split + "_sample" * is_sample, step, found[split])
        return found

    def _recorded(self, data: Dataset, step: int) -> dict[str, dict[str, Any]]:
        """Return the kept results that are of these weights and these tokens, and have every figure."""
        found, kept = {}, read_evaluations(self._folder)
        for split in filter(data.tokens, HELD_OUT):
            wanted = about_split(data, split) | {"step": step, "tokens": scored_tokens(data, split)}
            for result in kept:
                if wanted.items() <= result.items() and set(FIGURES) <= result.keys():
                    found[split] = result
        return found

    def reached(self, step: int, column: int) -> float:
        """Estimate the tokens (column 1) or seconds (column 2) at a step, which need not have been logged."""
        steps, values = self.progress[:, 0], self.progress[:, column]
        if step <= steps[-1]:
            return float(np.interp(step, steps, values))
        return float(values[-1] * step / max(steps[-1], 1))


def find_entries(places: Sequence[Folder], data: Dataset | None) -> tuple[list[RunEntry], list[ModelEntry]]:
    """Take each place that is a run, a model or a file, and the runs and models directly inside any other."""
    runs: dict[str, Folder] = {}
    models: dict[str, Folder] = {}
    for place in places:
        if not place.exists():
            raise UserError(f"{place} does not exist; give run folders, model folders, or folders of them")
        kinds = [(place, KIND if place.is_file() else place.kind())]
        if kinds[0][1] not in (KIND, run_folder.KIND):
            kinds = [(each, each.kind()) for name in place.names() if (each := place / name).is_folder()]
        if not {KIND, run_folder.KIND}.intersection(kind for _, kind in kinds):
            cure = "give run folders, model folders, or folders of them"
            raise UserError(f"{place} is not a run folder, and holds none; {cure}")
        runs |= {each.identity: each for each, kind in kinds if kind == run_folder.KIND}
        models |= {each.identity: each for each, kind in kinds if kind == KIND}
    return [RunEntry(each, data) for each in runs.values()], list(map(ModelEntry, models.values()))
