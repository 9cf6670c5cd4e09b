"""`distlm eval` measures a model's perplexity."""

from contextlib import AbstractContextManager, nullcontext

from distlm.config.schema import EvalConfig, MeshConfig
from distlm.corpus.dataset import WORKSPACE, Dataset
from distlm.corpus.readers.spans import Reading, Span
from distlm.errors import UserError
from distlm.model_folder import StoredModel
from distlm.scoring.loading import Runner, exactly, open_model
from distlm.scoring.perplexity import Evaluation, evaluate, examples_in_file, metered
from distlm.store.folder import MANIFEST, Folder


def evaluate_model(model: str, text: str, split: str | None, config: EvalConfig) -> tuple[Evaluation, bool]:
    """Evaluate on a text file, or on a split of prepared data, which is the test split by default.

    The second result says whether the model was trained with a normaliser penalty, as fast scoring needs.
    """
    place, source = Folder(model), Folder(text)
    stored = None if place.is_file() else StoredModel.find(place)  # first, in case the arguments are swapped
    if (entry := source.entry()) is None:
        raise UserError(f"{source} does not exist; check the path")
    if split and not entry.is_folder:
        raise UserError(f"--split is for prepared data, and {source} is a file")
    if entry.is_folder and not source.exists(MANIFEST) and not source.exists(WORKSPACE):
        cure = f"give one file of text, or use `distlm prepare` with vocab.source={place}"
        raise UserError(f"{source} is not prepared data; {cure}")
    data = Dataset(source) if entry.is_folder else None
    with _runner(config) as run:
        opened = open_model(place, data, "give eval the text file instead", run)
        if data:
            examples = data.split(split or "test", opened.order)
            result = evaluate(opened, metered(examples, examples.tokens))
            empty = f"the {split or 'test'} split of {source} is empty; choose another with --split"
        else:
            reading = Reading(Span.of(entry, config), config)
            result = evaluate(opened, metered(examples_in_file(opened, reading), None))
            empty = f"there is no text in {source}"
    if result is None:
        raise UserError(empty)
    return result, bool(stored and stored.manifest.get("normalizer_penalty"))


def _runner(config: EvalConfig) -> AbstractContextManager[Runner]:
    if config.parallel == MeshConfig() and not config.ray.address:
        return nullcontext(exactly)
    from distlm.runtime.evaluating import on_mesh  # imports torch, which an n-gram model does not need

    return on_mesh(config)
