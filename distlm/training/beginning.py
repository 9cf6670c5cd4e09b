"""The weights that a new run takes from elsewhere, before its first step."""

import logging
from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from distlm.config.schema import TrainConfig, as_typed
from distlm.corpus.dataset import Dataset
from distlm.corpus.vocabulary import SPECIAL_WORDS
from distlm.errors import UserError
from distlm.features.given import Given, read_vectors
from distlm.model.stored_network import StoredNetwork
from distlm.model.tensors import cut_rows
from distlm.softmax import LAYERS
from distlm.storage import Folder
from distlm.training.crew import Crew

Beginning = Callable[[Crew], object]

_NO_SHAPE = ("dropout", "nonnegative")

log = logging.getLogger(__name__)


def find_beginning(config: TrainConfig, data: Dataset) -> Beginning | None:
    """Refuses what does not fit this run."""
    if config.train.init_from:
        stored = _fitting_model(Folder(config.train.init_from), config, data)
        return lambda crew: crew.call("load", stored, False)
    if config.train.init_features:
        words, values = _given_features(config.train.init_features, config.model.features, data)
        blocks = cut_rows(len(words), values[:1].nbytes)
        return lambda crew: [crew.call("set_features", words[each], values[each]) for each in blocks]
    return None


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
    if LAYERS[stored.softmax].Order is not LAYERS[config.softmax.name].Order:
        needed["softmax"] = stored.softmax
    if needed:
        cure = " ".join(f"{key}={as_typed(value)}" for key, value in needed.items())
        raise UserError(f"train.init_from names a model of another shape; set {cure}")
    return stored


def _given_features(source: str, width: int, data: Dataset) -> Given:
    if source == "lsi":
        from distlm.features.lsi import lsi_features  # scikit-learn takes a second to import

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
