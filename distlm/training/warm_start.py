"""The weights that a new run takes from elsewhere, before its first step."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import numpy as np

from distlm.config.schema import TrainConfig, as_typed
from distlm.corpus.dataset import Dataset
from distlm.corpus.vocabulary import SPECIAL_WORDS
from distlm.errors import UserError
from distlm.extras import require_extra
from distlm.network.features.given import Given, read_vectors
from distlm.network.softmax import OUTPUT_LAYERS
from distlm.network.stored import StoredNetwork
from distlm.store.folder import Folder
from distlm.store.tensors import cut_rows
from distlm.training.group import WorkerGroup
from distlm.training.worker import Worker

WarmStart = Callable[[WorkerGroup[Worker]], object]

_NO_SHAPE = ("dropout", "nonnegative")

log = logging.getLogger(__name__)


def find_warm_start(config: TrainConfig, data: Dataset) -> WarmStart | None:
    """Refuses what does not fit this run."""
    if config.train.init_from:
        stored = _fitting_model(Folder(config.train.init_from), config, data)
        return lambda group: group.call(lambda worker: worker.load(stored, resume=False))
    if config.train.init_features:
        return partial(
            _set_features, _given_features(config.train.init_features, config.model.features, data)
        )
    return None


def _set_features(given: Given, group: WorkerGroup[Worker]) -> None:
    def send(words: np.ndarray, values: np.ndarray) -> None:
        group.call(lambda worker: worker.set_features(words, values))

    for block in cut_rows(len(given.words), given.values[:1].nbytes):
        send(given.words[block], given.values[block])


def _fitting_model(place: Folder, config: TrainConfig, data: Dataset) -> StoredNetwork:
    stored = StoredNetwork.find(place)
    stored.check_vocabulary(data, "train.init_from needs the same")
    needed = {
        f"model.{key}": theirs
        for key, theirs in asdict(stored.config).items()
        if key not in _NO_SHAPE and theirs != getattr(config.model, key)
    }
    if not stored.config.subwords:
        needed.pop("model.buckets", None)
    if config.model.nonnegative and not stored.config.nonnegative:
        needed["model.nonnegative"] = False
    if OUTPUT_LAYERS[stored.softmax].Order is not OUTPUT_LAYERS[config.softmax.name].Order:
        needed["softmax"] = stored.softmax
    if needed:
        cure = " ".join(f"{key}={as_typed(value)}" for key, value in needed.items())
        raise UserError(f"train.init_from names a model of another shape; set {cure}")
    return stored


def _given_features(source: str, width: int, data: Dataset) -> Given:
    if source == "lsi":
        require_extra("analysis", "train.init_features=lsi")
        from distlm.network.features.lsi import lsi_features

        given = lsi_features(data, width)
    else:
        given = read_vectors(Folder(source), data.vocabulary(), width)
    counts, first = data.counts(), len(SPECIAL_WORDS)
    covered = given.words[(given.words >= first) & (given.words < len(counts))]
    log.info(
        "train.init_features covers %s of %s words, and %.1f%% of their occurrences in training",
        f"{len(covered):,}",
        f"{len(counts) - first:,}",
        100 * counts[covered].sum() / np.maximum(counts[first:].sum(), 1),
    )
    return given
