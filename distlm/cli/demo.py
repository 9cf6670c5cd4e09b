import logging
from typing import Annotated

import typer

from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError

_SHOWN_WORDS = ("file", "integer", "returns", "two", "should", "first")

log = logging.getLogger(__name__)


@takes_settings("", "Settings, as for train.")
def command(
    line: CommandLine,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for the text, data and run.")
    ] = "distlm-demo",
) -> None:
    """Prepare, train and evaluate on Python's own documentation.

    \b
    Example:
      distlm demo --out /tmp/demo train.epochs=2
    """
    from distlm.config.schema import PrepareConfig, TokenizerConfig, TrainConfig, VocabConfig
    from distlm.store.folder import MANIFEST, Folder

    if line.paths:
        raise UserError(f"{line.paths[0]} is not a KEY=VALUE setting; name the demo's folder with --out")
    folder = Folder.for_output(out)
    text, prepared, run = folder / "python-docs.txt", folder / "data", folder / "run"
    config = line.settings(TrainConfig, ["recipe=demo"], data=prepared.location, run=run.location).load()

    from distlm.commands.prepare import prepare
    from distlm.corpus.dataset import Dataset
    from distlm.corpus.python_docs import paragraphs
    from distlm.experiments.run import train
    from distlm.lexical.vectors import WordVectors
    from distlm.runs.mirror import how_to_open
    from distlm.scoring.loading import open_network
    from distlm.scoring.models import Unigram
    from distlm.scoring.perplexity import evaluate

    if not (prepared.exists(MANIFEST) and text.exists()):
        log.info("preparing Python's documentation in %s", folder)
        folder.put("python-docs.txt", "\n".join(paragraphs()).encode())
        preparation = PrepareConfig(
            tokenizer=TokenizerConfig(lowercase=True, fold_digits=True), vocab=VocabConfig(min_count=3)
        )
        prepare([text.location], {}, prepared, preparation)
    data = Dataset(prepared)
    train(config)

    model = open_network(run)
    print("Test perplexity (lower is better)")
    for name, scorer in (("this model", model), ("unigram", Unigram(model.vocabulary))):
        if result := evaluate(scorer, data.split("test", scorer.order)):
            print(f"  {name:12}{result.perplexity:8.1f}")
    print("Nearest words")
    space = WordVectors.of(model, "input")
    for word in _SHOWN_WORDS:
        if word in model.vocabulary.ids:
            near = space.nearest(model.vocabulary.ids[word], count=5, among=1000)
            print(f"  {word:12}{', '.join(space.word(other) for other, _ in near)}")
    print(f"The run is in {run}")
    if where := how_to_open(run, config.tracking):
        print(f"To see it in MLflow: {where}")
