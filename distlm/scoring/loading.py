"""From what a user calls MODEL to a language model of any family."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from distlm.corpus.dataset import Dataset
from distlm.errors import DamagedError, UserError
from distlm.model_folder import MIXTURE, NEURAL, NGRAM, StoredModel
from distlm.ngram.arpa_reader import read_arpa
from distlm.ngram.model import NgramModel
from distlm.scoring.mixture import Mixture
from distlm.scoring.models import StorableModel
from distlm.store.folder import Folder

if TYPE_CHECKING:  # torch takes seconds to import
    from distlm.network.inference import NeuralModel
    from distlm.network.stored import StoredNetwork

Runner = Callable[["StoredNetwork"], StorableModel]
"""A way to run a network."""


def exactly(stored: "StoredNetwork") -> StorableModel:
    from distlm.network.inference import NeuralModel

    return NeuralModel(stored)


def quickly(stored: "StoredNetwork") -> StorableModel:
    from distlm.network.inference import FastNeuralModel

    return FastNeuralModel(stored)


def unloaded(stored: "StoredNetwork") -> StorableModel:
    """It can be copied, whatever its size, and cannot score."""
    from distlm.network.inference import NeuralModelBase

    return NeuralModelBase(stored)


def open_model(
    place: Folder, data: Dataset | None = None, cure: str = "", run: Runner = exactly
) -> StorableModel:
    """A model folder, a run folder or an ARPA file, over the vocabulary of `data` if that is given.

    Only an ARPA file may have another vocabulary. `cure` says what to do about any other model that has.
    """
    if (entry := place.entry()) and not entry.is_folder:
        model = read_arpa(entry)
        return model.over(data.vocabulary()) if data else model
    stored = StoredModel.find(place)
    if data:
        stored.check_vocabulary(data, cure)
    try:
        return _load(stored, run)
    except DamagedError as error:
        other = ", or name another of the run's checkpoints" if stored.family == NEURAL else " from a copy"
        raise DamagedError(f"{str(error).partition('; ')[0]}; restore it{other}") from error
    except (LookupError, TypeError, ValueError, SafetensorError) as error:
        raise UserError(
            f"{stored.folder} is not a model that this distlm can read ({type(error).__name__}: {error}); "
            "upgrade distlm, or make the model again"
        ) from error


def open_network(place: Folder) -> "NeuralModel":
    """The network that MODEL is, or the first that it mixes."""
    from distlm.network.inference import NeuralModel

    for model in networks_in(open_model(place)):
        assert isinstance(model, NeuralModel)
        return model
    raise UserError(f"{place} is an n-gram model, which has no word vectors; give one from `distlm train`")


def networks_in(model: StorableModel) -> Iterator[StorableModel]:
    if isinstance(model, Mixture):
        for part in model.parts:
            yield from networks_in(part)
    elif not isinstance(model, NgramModel):
        yield model


def _load(stored: StoredModel, run: Runner) -> StorableModel:
    if stored.family == NEURAL:
        from distlm.network.stored import StoredNetwork

        model = run(StoredNetwork(stored.folder))
        len(model.vocabulary)  # now, as a run that is still training may replace it
        return model
    if stored.family == NGRAM:
        return NgramModel.load(stored)
    if stored.family == MIXTURE:
        return Mixture.load(stored, partial(_load, run=run))
    raise UserError(f"{stored.folder} is of the {stored.family} family, from a newer distlm; upgrade distlm")
