"""Load the MODEL argument of a command as a language model of any family."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from distlm.data import trees
from distlm.data.dataset import Dataset
from distlm.errors import DamagedError, UserError
from distlm.ngram.arpa import read_arpa
from distlm.ngram.model import NgramModel
from distlm.scoring.mixture import Mixture, networks_in
from distlm.scoring.models import StorableModel
from distlm.store.folder import Folder
from distlm.store.model_folder import MIXTURE, NEURAL, NGRAM, Result, StoredModel

if TYPE_CHECKING:  # These are imported late, because torch takes seconds to import.
    from distlm.model.inference import NeuralModel
    from distlm.model.stored import StoredNetwork

Runner = Callable[["StoredNetwork"], StorableModel]
"""A runner turns a stored network into a model, and so decides how the network is run."""


def exactly(stored: "StoredNetwork", device: str = "cpu") -> StorableModel:
    from distlm.model.inference import NeuralModel

    return NeuralModel(stored.on(device))


def quickly(stored: "StoredNetwork", device: str = "cpu") -> StorableModel:
    from distlm.model.inference import FastNeuralModel

    return FastNeuralModel(stored.on(device))


def as_meant(stored: "StoredNetwork", device: str = "cpu") -> StorableModel:
    """Score quickly if the network was made for that, and has learned its normaliser well enough."""
    from distlm.model.inference import NotNormalised

    if stored.config.fast:
        try:
            return quickly(stored, device)
        except NotNormalised as error:
            logging.getLogger(__name__).warning("scoring exactly, which is far slower, because %s", error)
    return exactly(stored, device)


def unloaded(stored: "StoredNetwork") -> StorableModel:
    """Return a model that reads no weights. It can be copied whatever its size, but cannot score."""
    from distlm.model.inference import NeuralModelBase

    return NeuralModelBase(stored)


def open_model(
    place: Folder, data: Dataset | None = None, cure: str = "", run: Runner = exactly
) -> StorableModel:
    return read_model(place, lambda model, _: model, data, cure, run)


def copy_model(place: Folder, out: Folder, data: Dataset | None = None, cure: str = "") -> None:
    """Write a model folder that needs nothing else, without loading a network's weights."""
    read_model(place, lambda model, _: model.save(out), data, cure, unloaded)


def read_model(
    place: Folder,
    use: Callable[[StorableModel, StoredModel | None], Result],
    data: Dataset | None = None,
    cure: str = "",
    run: Runner = exactly,
) -> Result:
    """Open a model folder, a run folder or an ARPA file, over the vocabulary of `data` if given.

    `use` gets the model, and its stored form unless it is a file. It is called again if a run replaces the
    weights before it has read them.

    Only an ARPA file is converted to the vocabulary. Any other mismatch is refused, with `cure` as advice.
    """
    if (entry := place.entry()) and not entry.is_folder:
        model = read_arpa(entry)
        return use(model.over(data.vocabulary()) if data else model, None)

    def read(stored: StoredModel) -> Result:
        if data:
            data.check_vocabulary(stored, cure)
        try:
            model = _load(stored, run)
        except DamagedError as error:
            repair = "restore it from a copy"
            if stored.family == NEURAL:
                repair = "restore it, or name another of the run's checkpoints"
            raise DamagedError(f"{str(error).partition('; ')[0]}; {repair}") from error
        except (LookupError, TypeError, ValueError, SafetensorError) as error:
            raise UserError(
                f"{stored.folder} is not a model that this distlm can read "
                f"({type(error).__name__}: {error}); upgrade distlm, or make the model again"
            ) from error
        return use(model, stored)

    return StoredModel.read_whole(place, read)


def require_left_to_right(model: StorableModel, place: Folder) -> None:
    if model.vocabulary.tokenizer.name == trees.TOKENIZER:
        raise UserError(
            f"{place} was trained with contexts=tree, so it cannot score text from left to right; "
            "use its word vectors with distlm neighbors or export"
        )


def open_network(place: Folder) -> "NeuralModel":
    """Open the network at `place`, or the first network in the mixture there."""
    from distlm.model.inference import NeuralModel

    for model in networks_in(open_model(place)):
        assert isinstance(model, NeuralModel)
        return model
    raise UserError(f"{place} is an n-gram model, which has no word vectors; give one from `distlm train`")


def _load(stored: StoredModel, run: Runner) -> StorableModel:
    if stored.family == NEURAL:
        from distlm.model.stored import StoredNetwork

        model = run(StoredNetwork(stored.folder, stored.manifest))
        len(model.vocabulary)  # Read it now, because a run that is still training may replace it.
        return model
    if stored.family == NGRAM:
        return NgramModel.load(stored)
    if stored.family == MIXTURE:
        return Mixture.load(stored, partial(_load, run=run))
    raise UserError(f"{stored.folder} is of the {stored.family} family, from a newer distlm; upgrade distlm")
