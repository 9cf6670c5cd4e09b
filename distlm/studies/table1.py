"""This trains and scores every model of Table 1 of the paper, and sets it beside its published perplexity."""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

from distlm import __version__
from distlm.config.compose import Settings
from distlm.config.schema import NgramConfig, RayConfig, TrainConfig
from distlm.config.unused import warn_of_unused
from distlm.config.values import check
from distlm.data.dataset import Dataset, fingerprint
from distlm.data.examples import concatenate
from distlm.data.vocabulary import load_counts
from distlm.errors import DistlmError, UserError
from distlm.ngram.estimation.driver import Estimation
from distlm.runtime.tasks import runner
from distlm.scoring.loading import open_model
from distlm.scoring.mixture import Mixture
from distlm.store.folder import MANIFEST, Folder
from distlm.store.model_folder import StoredModel
from distlm.store.run_folder import read_status
from distlm.studies.sweep import Sweep
from distlm.tables import Column, Row
from distlm.training.request import Request
from distlm.training.run import TrainingRun, train_run

COLUMNS = [
    Column("model", "model"),
    Column("order", "n", "d"),
    Column("hidden", "h", "d"),
    Column("features", "m", "d"),
    Column("direct", "direct"),
    Column("mixed", "mixed"),
    Column("softmax", "softmax"),
    Column("valid", "valid", ".1f"),
    Column("test", "test", ".1f"),
    Column("ratio", "/ KN5", ".3f"),
    Column("paper_test", "paper's test", "d"),
    Column("paper_ratio", "/ its KN5", ".3f"),
]


class _Network(NamedTuple):
    settings: tuple[str, ...]
    names: tuple[str, str]
    """The paper names the network alone, and then its equal mixture with the interpolated trigram."""
    paper: tuple[int, int] | tuple[None, None]


RECIPE = "recipe=brown_mlp9"
SCORES = "scores.json"
_SAMPLED = "softmax=sampled"
_SAMPLED_NETWORKS = [
    _Network(("model=mlp1",), ("MLP1", "MLP2"), (268, 257)),
    _Network(("model=mlp3",), ("MLP3", "MLP4"), (310, 272)),
    _Network(("model=mlp5",), ("MLP5", "MLP6"), (279, 259)),
    # None of the paper's pairs differs in its direct connections alone.
    _Network(("model=mlp5", "model.direct=false"), ("MLP5, not direct", "MLP6, not direct"), (None, None)),
    _Network(("model=mlp7",), ("MLP7", "MLP8"), (293, 270)),
]
_MLP9 = _Network(("model=mlp9",), ("MLP9", "MLP10"), (276, 252))
_NGRAMS = [
    ("interpolated", 3, 336),
    ("classes", 3, 312),
    ("kneser_ney", 3, 323),
    ("kneser_ney", 4, 321),
    ("kneser_ney", 5, 321),
]
_SPLITS = "valid", "test"

log = logging.getLogger(__name__)


class Table1:
    """Builds the table, and keeps finished work for a rerun. The settings apply to every network."""

    def __init__(self, folder: Folder, settings: Settings[TrainConfig]) -> None:
        def config(*own: str) -> TrainConfig:
            check(found := replace(settings, overrides=[*own, *settings.overrides]).unchecked())
            return found

        self._folder, self._typed = folder, settings.typed
        self._sampled = [config(_SAMPLED, *each.settings) for each in _SAMPLED_NETWORKS]
        self._mlp9 = config(*_MLP9.settings)

    def rows(self, data: Dataset) -> list[Row] | None:
        """Return the table's rows, or None if `train.max_steps` or `train.max_time` paused the training."""
        if not all(map(data.tokens, _SPLITS)):
            raise UserError(f"{data} lacks a validation or a test split; prepare it with both")
        if (runs := self._train_networks(data)) is None:
            return None
        ngrams = [self._ngram(data, *each) for each in _NGRAMS]
        rows, configs = [], [*self._sampled, self._mlp9]
        for network, config, run in zip([*_SAMPLED_NETWORKS, _MLP9], configs, runs, strict=True):
            model = config.model
            shape = {"order": model.order, "hidden": model.hidden, "features": model.features}
            about = shape | {"direct": "yes" if model.direct else "no", "softmax": config.softmax.name}
            scores = self._kept_scores(data, run, self._folder / "ngrams/interpolated-3")
            for at, mixed in enumerate(("no", "yes")):
                name, paper = network.names[at], network.paper[at]
                rows.append({"model": name, **about, "mixed": mixed, **scores[at], "paper_test": paper})
        for row in rows + ngrams:
            row["ratio"] = row["test"] / ngrams[-1]["test"]
            row["paper_ratio"] = row["paper_test"] and row["paper_test"] / ngrams[-1]["paper_test"]
        return rows + ngrams

    def _train_networks(self, data: Dataset) -> list[Folder] | None:
        def placed(config: TrainConfig, name: str) -> Request:
            return Request(replace(config, data=data.folders[0].location, run=(self._folder / name).location))

        try:
            TrainingRun(placed(self._mlp9, "mlp9"))  # finds mistakes before the long sweep starts
        except UserError as error:
            raise UserError(str(error).replace("--run", "--out")) from error
        warn_of_unused(self._sampled[0], self._typed)
        points = zip(_SAMPLED_NETWORKS, self._sampled, strict=True)
        sweep = Sweep([(list(each.settings), placed(config, "sampled")) for each, config in points])
        if len(sweep.trainings) < len(_SAMPLED_NETWORKS):
            raise UserError("these settings make two of the table's models the same; drop the model.* ones")
        if failures := sweep.execute():
            raise DistlmError(f"{'; '.join(failures)} failed; the same command tries again")
        train_run(placed(self._mlp9, "mlp9"))
        runs = [*(each.run for each in sweep.trainings.values()), self._folder / "mlp9"]
        return runs if all(read_status(run)["state"] == "finished" for run in runs) else None

    def _ngram(self, data: Dataset, smoothing: str, order: int, paper: int) -> Row:
        folder = self._folder / f"ngrams/{smoothing}-{order}"
        if not folder.exists(MANIFEST):
            with runner(RayConfig(), 1) as run:
                Estimation(data, folder, NgramConfig(smoothing, order)).execute(run)
        if load_counts(StoredModel(folder).folder).tolist() != data.counts().tolist():
            raise UserError(
                f"{folder} was made from other text than {data}; delete it, or choose another --out"
            )
        (scores,) = self._kept_scores(data, folder)
        return {"model": smoothing, "order": order, **scores, "paper_test": paper}

    def _kept_scores(self, data: Dataset, *places: Folder) -> list[Row]:
        """Return `_scores`, which are kept for as long as the models, the data and distlm stay the same."""
        manifests = [StoredModel.find(place).manifest for place in places]
        key = f"{places[0].name} ({fingerprint([manifests, data.fingerprint, __version__])})"
        cache = self._folder.get_json(SCORES) if self._folder.exists(SCORES) else {}
        if key not in cache:
            log.info("scoring %s", key)
            cache[key] = _scores(data, *places)
            self._folder.put_json(SCORES, cache)
        return list(cache[key])


def _scores(data: Dataset, *places: Folder) -> list[Row]:
    """Return the first model's perplexities and, if there is a second, those of their equal mixture."""
    mixture = Mixture.equal([open_model(place, data, "choose another --out") for place in places])
    rows: list[Row] = [{}, {}]
    for split in _SPLITS:
        examples = concatenate(list(data.split(split, mixture.reach)))
        by_part = mixture.by_part(examples)
        for row, logs in zip(rows, (by_part[0], mixture.combined(by_part, examples)), strict=True):
            row[split] = math.exp(-logs.mean())
    return rows[: len(places)]
