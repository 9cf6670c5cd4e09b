import json
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.arguments import Json
from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.config.schema import EvalConfig
    from distlm.scoring.loading import Runner


@takes_settings(
    "MODEL DATA|FILE", "A model folder, a run folder or an ARPA file, then prepared data or text."
)
def command(
    line: CommandLine,
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The split of DATA: train, valid or test (the default)."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure a model's perplexity.

    \b
    Example:
      distlm eval runs/first data/corpus --split valid
      distlm eval runs/huge data/corpus parallel.vocab=8 ray.address=auto
    """
    from distlm.config.schema import EvalConfig

    config = line.settings(EvalConfig).load()
    if len(line.paths) != 2:
        raise UserError("give a model and what to measure it on: distlm eval MODEL DATA|FILE")

    from distlm.corpus.dataset import WORKSPACE, Dataset
    from distlm.corpus.readers.spans import Reading, Span
    from distlm.model_folder import StoredModel
    from distlm.scoring.loading import open_model
    from distlm.scoring.perplexity import evaluate, examples_in_file, metered
    from distlm.store.folder import MANIFEST, Folder

    place, source = map(Folder, line.paths)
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
        model = open_model(place, data, "give eval the text file instead", run)
        if data:
            examples = data.split(split or "test", model.order)
            result = evaluate(model, metered(examples, examples.tokens))
            empty = f"the {split or 'test'} split of {source} is empty; choose another with --split"
        else:
            reading = Reading(Span.of(entry, config), config)
            result = evaluate(model, metered(examples_in_file(model, reading), None))
            empty = f"there is no text in {source}"
    if result is None:
        raise UserError(empty)

    if as_json:
        return print(json.dumps({key: value for key, value in asdict(result).items() if value is not None}))
    print(f"perplexity {result.perplexity:.2f} on {result.tokens:,} tokens")
    print(f"perplexity {result.perplexity_excluding_oov:.2f} without the {result.oov:,} unknown words")
    if stored and stored.manifest.get("normalizer_penalty"):
        mean, spread = result.log_normalizer_mean, result.log_normalizer_std
        print(f"log normaliser {mean:+.3f} nats, standard deviation {spread:.3f}; --fast takes it as 0")


def _runner(config: "EvalConfig") -> "AbstractContextManager[Runner]":
    from distlm.config.schema import MeshConfig
    from distlm.scoring.loading import exactly

    if config.parallel == MeshConfig() and not config.ray.address:
        return nullcontext(exactly)
    from distlm.runtime.evaluating import on_mesh

    return on_mesh(config)
