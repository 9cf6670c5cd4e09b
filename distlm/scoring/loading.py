"""From what a user calls MODEL to a language model of any family."""

from distlm.corpus.dataset import Dataset
from distlm.errors import DamagedError, UserError
from distlm.model.folder import MIXTURE, NEURAL, NGRAM, StoredModel
from distlm.ngram.arpa_reader import read_arpa
from distlm.ngram.model import NgramModel
from distlm.scoring.mixture import Mixture
from distlm.scoring.models import StorableModel
from distlm.storage import Folder


def open_model(place: Folder, data: Dataset | None = None, cure: str = "") -> StorableModel:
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
        return _load(stored)
    except DamagedError as error:
        other = ", or name another of the run's checkpoints" if stored.family == NEURAL else " from a copy"
        raise DamagedError(f"{error}; restore it{other}") from error


def _load(stored: StoredModel) -> StorableModel:
    if stored.family == NEURAL:
        from distlm.scoring.neural import NeuralModel  # torch takes seconds to import

        return NeuralModel(stored.folder)
    if stored.family == NGRAM:
        return NgramModel.load(stored)
    if stored.family == MIXTURE:
        return Mixture.load(stored, _load)
    raise UserError(f"{stored.folder} is of the {stored.family} family, from a newer distlm; upgrade distlm")
