"""`distlm demo` prepares, trains and evaluates on Python's own documentation, which needs no download."""

import logging
from typing import NamedTuple

from distlm.commands.prepare import prepare_text
from distlm.commands.train import train
from distlm.config.compose import AUTO, Given, Settings
from distlm.config.limits import check
from distlm.config.schema import PrepareConfig, TokenizerConfig, TrainConfig, VocabConfig
from distlm.data.dataset import Dataset
from distlm.data.python_docs import paragraphs
from distlm.scoring.loading import open_network
from distlm.scoring.models import Unigram
from distlm.scoring.perplexity import evaluate
from distlm.store.folder import MANIFEST, Folder
from distlm.store.ledger import ResultFolder
from distlm.tools.words.vectors import WordVectors
from distlm.training.identity import LENGTHS, has_saved
from distlm.training.request import fill_in

_EXAMPLE_WORDS = ("file", "integer", "returns", "two", "should", "first")
_BUDGET = "train.budget=45s"  # Preparing and evaluating take the rest of a minute.

log = logging.getLogger(__name__)


class DemoResult(NamedTuple):
    perplexities: dict[str, float]
    neighbors: dict[str, list[str]]
    mlflow: str | None


def default_settings(run: Folder, given: Given) -> list[str]:
    """Return the demo's recipe and length, unless the user or a run that it resumes has its own."""
    if given.recipe not in (None, AUTO) or (run.is_file(MANIFEST) and has_saved(run)):
        return []
    return [f"recipe={AUTO}"] + ([] if given.keys.intersection(LENGTHS) else [_BUDGET])


def demo(out: Folder, settings: Settings[TrainConfig]) -> DemoResult:
    """Run the demo in `out`. `settings` must name its subfolders `data` and `run`."""
    check(settings.unchecked(), combinations=False)  # A mistake is refused before anything is written.
    text, prepared = out / "python-docs.txt", out / "data"
    if not (prepared.exists(MANIFEST) and text.exists()):
        results = ResultFolder(out, [text.name], later=["data", "run"])
        log.info("preparing Python's documentation in %s", out)
        prose = (each for each in paragraphs() if "<s>" not in each.lower())  # A start mark gets a warning.
        results.put(text.name, "\n".join(prose).encode())
        tokenizer, vocab = TokenizerConfig(lowercase=True, fold_digits=True), VocabConfig(min_count=3)
        prepare_text([text.location], {}, prepared, PrepareConfig(tokenizer=tokenizer, vocab=vocab))
    data, mlflow = Dataset(prepared), train(fill_in(settings)).mlflow
    model = open_network(out / "run")
    perplexities = {
        name: result.perplexity
        for name, each in (("this model", model), ("unigram", Unigram(model.vocabulary)))
        if (result := evaluate(each, data.split("test", each.reach)))
    }
    space, ids = WordVectors.of(model, "input"), model.vocabulary.ids
    neighbors = {
        word: [space.word(other) for other, _ in space.nearest(ids[word], count=5, among=1000)]
        for word in _EXAMPLE_WORDS
        if word in ids
    }
    return DemoResult(perplexities, neighbors, mlflow)
