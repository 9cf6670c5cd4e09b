"""Write stored models again: mixed with each other, with a prior, or in another format.

A failure leaves nothing, and a kill does not hinder the next try. The folder may also hold the user's files,
and an object store cannot rename a finished folder into place. So a marker says that the files with a model's
names are leftovers. Without the marker, they are the user's.
"""

import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distlm.data.dataset import Dataset
from distlm.data.examples import Examples
from distlm.data.readers.compression import compressor_for
from distlm.data.vocabulary import union_of
from distlm.errors import DistlmError, UserError
from distlm.ngram.arpa import write_arpa
from distlm.ngram.model import NgramModel
from distlm.scoring.evaluation import metered
from distlm.scoring.loading import copy_model, open_model, open_network, require_left_to_right, unloaded
from distlm.scoring.mixture import FITTED_TOKENS, Mixture, part_folder
from distlm.store.folder import MANIFEST, Folder
from distlm.store.model_folder import NGRAM, StoredModel, new_model_folder
from distlm.store.streams import DRAFT_NAME
from distlm.tables import Row
from distlm.tracking.packaging import write_mlflow_model

_PRIOR_TOKENS = 50_000
_FILES = r"manifest\.json|vocabulary\.parquet|[^/]+-\d{9,}\.safetensors"
_NESTED = rf"(parts/\d+/)*({_FILES}|tokenizer\.json)"
_MODEL = rf"{_FILES}|parts/\d+/{_NESTED}"  # A tokenizer.json at the top may well be the user's.


class _Contents(NamedTuple):
    """This describes what one format writes. `files` and `folders` are patterns for relative paths."""

    marker: str
    last: str
    """This file is written last, and makes the folder complete."""
    files: str
    folders: str


_MODEL_FOLDER = _Contents(".unfinished-model", MANIFEST, _MODEL, r"(parts/\d+/)*(parts/)?")
_MLFLOW_MODEL = _Contents(
    ".unfinished-mlflow",
    "MLmodel",
    rf"MLmodel|(conda|python_env)\.yaml|requirements\.txt|data/model/{_NESTED}",
    rf"data/(model/{_MODEL_FOLDER.folders})?",
)


def mix(models: Sequence[str], fit: str | None, out: str, weights: str, cache: int | None) -> list[Row]:
    """Mix models and a cache. Return a row for each and one for the mixture, with what fitting found."""
    data = Dataset(Folder(fit)) if fit else None
    folder, places = new_model_folder(out), list(map(Folder, models))
    if data:
        data.require_text("a mixture")
    cure = "make both models and DATA with one vocabulary, as prepare's vocab.source gives"
    names = [*places, f"a cache of {cache:,} words", folder] if cache else [*places, folder]
    rows: list[Row] = [{"model": str(name)} for name in names]
    with _writing(folder, _MODEL_FOLDER):
        # The weights are fitted to the copies, because a run that is still training will replace its own.
        copies = [part_folder(folder, number) for number in range(len(places))]
        if data:
            for place, copy in zip(places, copies, strict=True):
                copy_model(place, copy, data, cure)
        else:
            _copy_alike(places, copies)
        parts = [open_model(copy) for copy in copies]
        mixture = Mixture.equal(parts, data if weights == "binned" else None, cache)
        if data and weights != "half":
            _fit(mixture, data.to_fit_on(mixture.reach, FITTED_TOKENS), rows, "")
            if cache:
                alone = data.to_fit_on(mixture.reach._replace(crosses=False), FITTED_TOKENS)
                _fit(mixture, alone, rows, "_alone")
        mixture.commit(folder)
    return rows


def _copy_alike(places: list[Folder], copies: list[Folder]) -> None:
    """Copy models over one vocabulary: that of the folders among them, or else all the ARPA files' words."""
    models = [open_model(place, run=unloaded) for place in places]
    fixed = [model.vocabulary for model, place in zip(models, places, strict=True) if place.is_folder()]
    if len({each.description["vocab_fingerprint"] for each in fixed}) > 1:
        raise UserError("the models have different vocabularies; prepare one's data with vocab.source=OTHER")
    shared = fixed[0] if fixed else union_of([model.vocabulary for model in models])
    for model, place, copy in zip(models, places, copies, strict=True):
        if isinstance(model, NgramModel) and not place.is_folder():
            model.over(shared).save(copy)
        else:
            copy_model(place, copy)


def _fit(mixture: Mixture, held_out: Examples, rows: list[Row], suffix: str) -> None:
    """Fit one set of weights, and add it and the perplexities to the rows, under keys with a suffix."""
    by_model = np.hstack([mixture.by_part(chunk) for chunk in metered(held_out.in_chunks(), held_out.size)])
    if mixture.cache and not suffix:
        mixture.fit_cache(by_model, held_out)
    weights = mixture.fit(by_part := mixture.with_cache(by_model, held_out), held_out)
    scored = [*rows[: len(by_model)], rows[-1]]
    for row, log_probs in zip(scored, [*by_model, mixture.combined(by_part, held_out)], strict=True):
        row[f"perplexity{suffix}"] = math.exp(min(-log_probs.mean(), 700))
    for row, by_bin in zip(rows, weights.T, strict=False):
        row[f"weight{suffix}"] = " to ".join(dict.fromkeys([f"{min(by_bin):.2f}", f"{max(by_bin):.2f}"]))


def with_prior(place: Folder, out: str, fit: str) -> list[Row]:
    """Write a network whose rare words are shrunk towards their spelling. Return what fitting that found."""
    from distlm.model.inference import NeuralModel
    from distlm.model.stored import StoredNetwork
    from distlm.tools.words.priors import write_with_prior  # N-gram models do not need torch.

    data, folder = Dataset(Folder(fit)), new_model_folder(out)
    data.check_vocabulary(StoredNetwork.find(place), "give --prior the data that the model was trained on")
    with _writing(folder, _MODEL_FOLDER), tempfile.TemporaryDirectory() as scratch:
        # Fitting reads the weights many times, and a run may replace its own meanwhile.
        copy_model(place, Folder(scratch))
        network = NeuralModel(StoredNetwork(Folder(scratch)))
        return write_with_prior(network, data.to_fit_on(network.reach, _PRIOR_TOKENS), folder)


def as_model(place: Folder, out: str) -> str:
    """Like the other `as_` functions, this returns a phrase that says what it wrote."""
    with _writing(folder := new_model_folder(out), _MODEL_FOLDER):
        copy_model(place, folder)
    return "a model folder that needs neither the run nor the data"


def as_mlflow(place: Folder, out: str) -> str:
    def copy_to(copy: Folder) -> None:
        copy_model(place, copy)
        require_left_to_right(open_model(copy, run=unloaded), place)

    folder = Folder.for_output(out)
    if _holds_more(folder, _MLFLOW_MODEL):
        raise UserError(f"{folder} is not empty; delete it, or choose another --out")
    with _writing(folder, _MLFLOW_MODEL):
        write_mlflow_model(copy_to, folder)
    return "an MLflow model"


def as_arpa(place: Folder, file: Folder) -> str:
    if place.is_file():
        raise UserError(f"{place} is a file already; give a model folder from `distlm ngram`")
    stored = StoredModel.find(place)
    if stored.family != NGRAM:
        raise UserError(f"{stored.folder} is of the {stored.family} family; give a model from `distlm ngram`")
    write_arpa(NgramModel.load(stored), file)
    return f"an ARPA file of order {stored.manifest['model']['order']}"


def as_word2vec(place: Folder, file: Folder, side: str, binary: bool) -> str:
    from distlm.tools.words.vectors import WordVectors  # imports torch, which n-gram models do not need

    space = WordVectors.of(open_network(place), side)
    file.put_chunks("", lambda: map(compressor_for(file.name), space.as_word2vec(binary)))
    return f"{len(space.values):,} {side} vectors of {space.values.shape[1]} numbers"


@contextmanager
def _writing(out: Folder, contents: _Contents) -> Iterator[None]:
    """Clear `out` of an earlier try, and of this one if it fails. The user's files are never replaced."""
    is_marked = out.exists(contents.marker) and not out.exists(contents.last)
    if not is_marked and (taken := [path for path in _paths(out, contents) if not path.endswith("/")]):
        cure = "move that and any other files of a model, or choose another --out"
        raise UserError(f"{out} already has a {taken[0]}; {cure}")
    is_new, parents = not out.exists(), [] if "://" in out.location else Path(out.location).parents
    new_parents = [parent for parent in parents if not parent.exists()]
    try:
        if is_marked:
            _clear(out, contents)
        out.put(contents.marker, b"")
        yield
    except BaseException:
        with suppress(OSError, DistlmError):  # If storage is away, the marker stays for the next try.
            out.delete(contents.last)
            _clear(out, contents)
            out.delete(contents.marker)
            if is_new and not out.names():
                out.delete("")
            for parent in new_parents:
                parent.rmdir()
        raise
    out.delete(contents.marker)


def _holds_more(out: Folder, contents: _Contents) -> bool:
    """Say whether `out` holds anything but the leftovers of an earlier try."""
    own = {contents.marker, *(_paths(out, contents) if out.exists(contents.marker) else ())} - {contents.last}
    return any(own.isdisjoint([name, f"{name}/"]) and not DRAFT_NAME.fullmatch(name) for name in out.names())


def _clear(out: Folder, contents: _Contents) -> None:
    for path in [*filter(DRAFT_NAME.fullmatch, out.names()), *_paths(out, contents)]:
        if not path.endswith("/") or all(map(DRAFT_NAME.fullmatch, (out / path[:-1]).names())):
            out.delete(path.removesuffix("/"))


def _paths(out: Folder, contents: _Contents, prefix: str = "") -> Iterator[str]:
    """Yield the paths that the format writes. A folder's ends in / and follows its own."""
    for entry in (out / prefix[:-1] if prefix else out).entries():
        path = prefix + entry.place.name
        if entry.is_folder and re.fullmatch(contents.folders, f"{path}/"):
            yield from _paths(out, contents, f"{path}/")
            yield f"{path}/"
        elif not entry.is_folder and re.fullmatch(contents.files, path):
            yield path
