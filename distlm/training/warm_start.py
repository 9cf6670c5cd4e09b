"""A warm start gives a new run its first weights from another model, from word vectors or from LSI."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from distlm.config.schema import TrainConfig, as_typed
from distlm.data.dataset import Dataset
from distlm.data.vocabulary import SPECIAL_WORDS
from distlm.errors import UserError
from distlm.model.features.given import InitialFeatures, lsi_features, read_vectors
from distlm.model.softmax import OUTPUT_LAYERS
from distlm.model.stored import StoredNetwork
from distlm.runtime.group import WorkerGroup
from distlm.store.folder import Folder
from distlm.store.tensors import cut_rows
from distlm.tables import dotted
from distlm.training.worker import Worker

WarmStart = Callable[[WorkerGroup[Worker]], object]

_SHAPE_INDEPENDENT = ("dropout", "nonnegative", "ngram_rows", "fast")

log = logging.getLogger(__name__)


def find_warm_start(config: TrainConfig, data: Dataset) -> WarmStart | None:
    """Return the warm start that the settings ask for, if any, and refuse one that does not fit the run."""
    if config.train.init_from:
        stored = StoredNetwork.find(place := Folder(config.train.init_from))
        cure = f"train.init_from needs the same, so prepare it with vocab.source={place}"
        data.check_vocabulary(stored, cure)
        require_shape(stored, config)
        if stored.config.ngram_rows:
            log.info("train.init_from takes every weight but the n-gram rows, which each epoch learns anew")
        return lambda group: StoredNetwork.read_whole(place, partial(_set_weights, group))
    if config.train.init_features:
        features = _initial_features(config.train.init_features, config.model.features, data)
        return partial(_set_features, features)
    return None


def _set_weights(group: WorkerGroup[Worker], stored: StoredNetwork) -> None:
    group.call(lambda worker: worker.load(stored, resume=False))


def _set_features(features: InitialFeatures, group: WorkerGroup[Worker]) -> None:
    def send(words: np.ndarray, values: np.ndarray) -> None:
        group.call(lambda worker: worker.set_features(words, values))

    for block in cut_rows(len(features.words), features.values[:1].nbytes):
        send(features.words[block], features.values[block])


def require_shape(stored: StoredNetwork, config: TrainConfig) -> None:
    if needed := shape_needed(stored, config):
        cure = " ".join(f"{key.removesuffix('.name')}={as_typed(value)}" for key, value in needed.items())
        raise UserError(f"train.init_from names a model of another shape; set {cure}")


def inheritable(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out the settings that say where a run's first weights and its text came from."""
    return {
        key: value for key, value in settings.items() if not key.startswith(("train.init_", "train.weights"))
    }


def shape_of(stored: StoredNetwork) -> dict[str, Any]:
    """Return the settings of a model that its weights depend on, by dotted key."""
    settings = asdict(stored.config).items()
    return {f"model.{key}": value for key, value in settings if key not in _SHAPE_INDEPENDENT}


def shape_needed(stored: StoredNetwork, config: TrainConfig) -> dict[str, Any]:
    """Return the settings that must change, by dotted key, before a run can start from stored weights."""
    ours = dotted(asdict(config))
    needed = {key: theirs for key, theirs in shape_of(stored).items() if theirs != ours[key]}
    if not stored.config.subwords:
        needed.pop("model.buckets", None)
    if config.model.nonnegative and not stored.config.nonnegative:
        needed["model.nonnegative"] = False
    if OUTPUT_LAYERS[stored.softmax].Order is not OUTPUT_LAYERS[config.softmax.name].Order:
        needed["softmax.name"] = stored.softmax
    return needed


def _initial_features(source: str, width: int, data: Dataset) -> InitialFeatures:
    if source == "lsi":
        features = lsi_features(data, width)
    else:
        features = read_vectors(Folder(source), data.vocabulary(), width)
    counts, first = data.counts(), len(SPECIAL_WORDS)
    covered = features.words[(features.words >= first) & (features.words < len(counts))]
    log.info(
        "train.init_features covers %s of %s words, and %.1f%% of their occurrences in training",
        f"{len(covered):,}",
        f"{len(counts) - first:,}",
        100 * counts[covered].sum() / np.maximum(counts[first:].sum(), 1),
    )
    return features
