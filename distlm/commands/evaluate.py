"""`distlm eval` measures the perplexity of models."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import NamedTuple

from distlm.config.schema import EvalConfig, MeshConfig
from distlm.corpus.dataset import WORKSPACE, Dataset
from distlm.corpus.examples import Reach
from distlm.corpus.readers.forms import as_trained
from distlm.corpus.readers.spans import Reading, Span
from distlm.errors import UserError
from distlm.model_folder import IN_MLFLOW, KIND, StoredModel
from distlm.ngram.arpa_reader import is_arpa
from distlm.ngram.model import NgramModel
from distlm.runs import run_folder
from distlm.runs.evaluations import record_evaluation
from distlm.runs.sync import send_results
from distlm.scoring.loading import Runner, exactly, read_model, require_left_to_right
from distlm.scoring.models import StorableModel
from distlm.scoring.perplexity import Evaluation, evaluate, examples_in_file, examples_in_split, metered
from distlm.store.folder import MANIFEST, Entry, Folder

_OTHER_VOCABULARY = "give eval the text file instead"


class Result(NamedTuple):
    model: str
    text: str
    evaluation: Evaluation
    is_self_normalised: bool
    """Whether the model was trained with a normaliser penalty, as fast scoring needs."""
    crosses_records: bool


def evaluate_models(paths: Sequence[str], split: str | None, config: EvalConfig) -> Iterator[Result]:
    """Evaluate each model on each text. The models come first, and a text is a file or prepared data.

    Every path is checked before the first result. A run's results are also kept in its folder and in MLflow.
    """
    first, *between, last = map(Folder, paths)
    places = [first, *itertools.takewhile(lambda place: _is_model(place, config.encoding), between)]
    # The models are found first, in case the arguments are swapped.
    found = [None if place.is_file() else StoredModel.find(place) for place in places]
    texts = [_text(source, split, first) for source in (*between[len(places) - 1 :], last)]
    for stored, text in itertools.product(found, texts):
        if stored and isinstance(text, Dataset):
            stored.check_vocabulary(text, _OTHER_VOCABULARY)
        elif isinstance(text, Entry) and text.size is None and len(places) > 1:
            raise UserError(f"{text.place} is a pipe, which only one model can read; save it as a file")
    for place in places:
        is_run, recorded = place.is_folder() and place.kind() == run_folder.KIND, False
        with _runner(config) as run:
            model, stored = read_model(place, lambda *found: found, run=run, encoding=config.encoding)
            require_left_to_right(model, place)
            reach = model.reach._replace(crosses=model.reach.crosses and config.cross_records)
            for text in texts:
                result = _evaluate(model, reach, text, split or "test", config, is_arpa=stored is None)
                if stored and is_run and reach == model.reach:
                    recorded |= _record(place, stored.manifest["step"], text, split or "test", result)
                name = str(text if isinstance(text, Dataset) else text.place)
                is_self_normalised = bool(stored and stored.manifest.get("normalizer_penalty"))
                yield Result(str(place), name, result, is_self_normalised, reach.crosses)
        if recorded:
            send_results(place)


def _is_model(place: Folder, encoding: str = "utf-8") -> bool:
    if (entry := place.entry()) and not entry.is_folder:
        return is_arpa(entry, encoding)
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
    if _is_model(source):
        raise UserError(f"{source} is a model; give the models first, and then prepared data or text files")
    if not source.exists(MANIFEST) and not source.exists(WORKSPACE):
        cure = f"give files of text, or use `distlm prepare` with vocab.source={model}"
        raise UserError(f"{source} is not prepared data; {cure}")
    return Dataset(source)


def _evaluate(
    model: StorableModel, reach: Reach, text: Dataset | Entry, split: str, config: EvalConfig, is_arpa: bool
) -> Evaluation:
    if isinstance(text, Dataset):
        text.require_text("eval")
        if is_arpa and isinstance(model, NgramModel):
            model = model.over(text.vocabulary())
        result = evaluate(model, examples_in_split(reach, text, split))
        empty = f"the {split} split of {text} is empty; choose another with --split"
    else:
        config = as_trained(config, model.vocabulary.reading)
        result = evaluate(
            model,
            metered(examples_in_file(reach, model.vocabulary, Reading(Span.of(text, config), config)), None),
        )
        empty = f"there is no text in {text.place}"
    if result is None:
        raise UserError(empty)
    return result


def _record(run: Folder, step: int, text: Dataset | Entry, split: str, result: Evaluation) -> bool:
    """Keep a result under the name of its split, or of any other text than the run's own."""
    if isinstance(text, Entry):
        return text.size is not None and record_evaluation(run, f"file_{text.place}", step, asdict(result))
    is_own = text.fingerprint == run.manifest(run_folder.KIND)["data_fingerprint"]
    about = {"held_out_fingerprint": text.held_out_fingerprint, "split": split}
    return record_evaluation(
        run, split if is_own else f"{text.folders[0].name}_{split}", step, asdict(result) | about
    )


def _runner(config: EvalConfig) -> AbstractContextManager[Runner]:
    if config.parallel == MeshConfig() and not config.ray.address:
        return nullcontext(exactly)
    from distlm.runtime.evaluating import on_mesh  # imports torch, which an n-gram model does not need

    return on_mesh(config)
