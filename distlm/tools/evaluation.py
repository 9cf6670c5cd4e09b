"""Measure the perplexity and the bits per byte of several models on several texts, as `eval` does."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from distlm.config.schema import EvalConfig, MeshConfig
from distlm.data.dataset import WORKSPACE, Dataset
from distlm.data.examples import Reach
from distlm.data.readers.forms import as_trained
from distlm.data.readers.spans import Reading, Span
from distlm.errors import UserError
from distlm.ngram.arpa import is_arpa
from distlm.ngram.model import NgramModel
from distlm.scoring.evaluation import (
    Evaluation,
    about_split,
    evaluate_file,
    evaluate_split,
    find_data,
    record_evaluation,
    require_known_split,
    text_of,
)
from distlm.scoring.loading import Runner, exactly, read_model, require_left_to_right
from distlm.scoring.models import StorableModel
from distlm.store import run_folder
from distlm.store.folder import MANIFEST, Entry, Folder
from distlm.store.model_folder import IN_MLFLOW, KIND, StoredModel
from distlm.tracking.mirror import send_results

_OTHER_VOCABULARY = "give eval the text file instead"


class Result(NamedTuple):
    model: str
    text: str
    evaluation: Evaluation
    is_self_normalised: bool
    """Whether the model was trained with a normaliser penalty, as fast scoring needs."""
    content: str
    """This identifies the text. Results that share it and `folds` can be ranked together."""
    folds: str


def evaluate_models(paths: Sequence[str], split: str | None, config: EvalConfig) -> Iterator[Result]:
    """Evaluate each model on each text. The models come first, and a text is a file or prepared data.

    Without a text, each run is evaluated on its own data. Every path is checked before the first result.
    A run's results are also kept in its folder and in MLflow.
    """
    first, *rest = map(Folder, paths)
    places = [first, *itertools.takewhile(is_model, rest[:-1])]
    if len(places) == len(rest) and rest[-1].is_folder() and is_model(rest[-1]):
        places.append(rest[-1])
    # The models are found first, in case the arguments are swapped.
    found = [None if place.is_file() else StoredModel.find(place) for place in places]
    given = [_text(source, split, first) for source in rest[len(places) - 1 :]]
    split, texts_by_model = split or "test", [given or [_own_data(place)] for place in places]
    for stored, texts in zip(found, texts_by_model, strict=True):
        for text in texts:
            if stored and isinstance(text, Dataset):
                text.check_vocabulary(stored, _OTHER_VOCABULARY)
            elif isinstance(text, Entry) and text.size is None and len(places) > 1:
                raise UserError(f"{text.place} is a pipe, which only one model can read; save it as a file")
    for place, texts in zip(places, texts_by_model, strict=True):
        is_run, recorded = place.is_folder() and place.kind() == run_folder.KIND, False
        with _runner(config) as run:
            model, stored = read_model(place, lambda *found: found, run=run)
            require_left_to_right(model, place)
            reach = model.reach._replace(crosses=model.reach.crosses and config.cross_records)
            is_self_normalised = bool(stored and stored.manifest.get("normalizer_penalty"))
            for text in texts:
                result, folds = _evaluate(model, reach, text, split, config, is_arpa=stored is None)
                if stored and is_run and reach == model.reach:
                    recorded |= _record(place, stored.manifest["step"], text, split, result)
                name = str(text if isinstance(text, Dataset) else text.place)
                content = (text_of(text, split) or text.fingerprint) if isinstance(text, Dataset) else name
                yield Result(str(place), name, result, is_self_normalised, content, folds)
        if recorded:
            send_results(place)


def _own_data(place: Folder) -> Dataset:
    cure = f"give prepared data or a text file, as in: distlm eval {place} DATA"
    if place.is_file() or place.kind() != run_folder.KIND:
        raise UserError(f"{place} is not a run, so it has no data of its own; {cure}")
    if (data := find_data(place)) is None:
        raise UserError(f"the data that {place} was trained on has moved or changed; {cure}")
    return data


def is_model(place: Folder) -> bool:
    if (entry := place.entry()) and not entry.is_folder:
        return is_arpa(entry)
    return place.is_folder() and (
        place.kind() in (KIND, run_folder.KIND) or (place.is_file("MLmodel") and place.is_folder(IN_MLFLOW))
    )


def _text(source: Folder, split: str | None, model: Folder) -> Dataset | Entry:
    if (entry := source.entry()) is None:
        raise UserError(f"{source} does not exist; check the path")
    if not entry.is_folder:
        if split:
            raise UserError(f"--split is for prepared data, and {source} is a file")
        return entry
    if is_model(source):
        raise UserError(f"{source} is a model; give the models first, and then prepared data or text files")
    if not source.exists(MANIFEST) and not source.exists(WORKSPACE):
        cure = f"give files of text, or use `distlm prepare` with vocab.source={model}"
        raise UserError(f"{source} is not prepared data; {cure}")
    return Dataset(source)


def _evaluate(
    model: StorableModel, reach: Reach, text: Dataset | Entry, split: str, config: EvalConfig, is_arpa: bool
) -> tuple[Evaluation, str]:
    """Return the result, and what the tokenizer that split the text has folded."""
    if isinstance(text, Entry):
        config = as_trained(config, model.vocabulary.reading)
        result = evaluate_file(model, reach, Reading(Span.of(text, config), config))
    else:
        text.require_text("eval")
        if is_arpa and isinstance(model, NgramModel):
            model = model.over(text.vocabulary())
        require_known_split(model.vocabulary, text, split)
        result = evaluate_split(model, reach, text, split)
    return result, model.vocabulary.tokenizer.folds


def _record(run: Folder, step: int, text: Dataset | Entry, split: str, result: Evaluation) -> bool:
    """Keep a result under the name of its split, or of any other text than the run's own."""
    if isinstance(text, Entry):
        return text.size is not None and record_evaluation(run, f"file_{text.place}", step, asdict(result))
    is_own = text.fingerprint == run.manifest(run_folder.KIND)["data_fingerprint"]
    name = split if is_own else f"{text.folders[0].name}_{split}"
    return record_evaluation(run, name, step, asdict(result) | about_split(text, split))


def _runner(config: EvalConfig) -> AbstractContextManager[Runner]:
    if config.parallel == MeshConfig() and not config.ray.address:
        return nullcontext(partial(exactly, device=config.device))
    from distlm.runtime.evaluating import on_mesh  # imports torch, which an n-gram model does not need

    return on_mesh(config)
