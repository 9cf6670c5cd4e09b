"""The commands that write a model without training a network: `ngram`, `mix` and `export`."""

from typing import Annotated

from typer import Argument, Option

from distlm.cli.arguments import ModelPath, Vectors, require_choice
from distlm.cli.settings import CommandLine, takes_settings
from distlm.config.schema import NgramConfig
from distlm.errors import UserError
from distlm.tables import Column, as_text

_WEIGHTS = ("fitted", "half", "binned")
_FORMATS = ("model", "word2vec", "word2vec-binary", "mlflow", "arpa")

ModelOut = Annotated[str | None, Option(metavar="MODEL", help="The model folder to write.")]


@takes_settings("DATA...", "Prepared data, and settings.")
def ngram(line: CommandLine, out: ModelOut = None) -> None:
    """Estimate an n-gram model.

    smoothing= is kneser_ney, interpolated, classes, katz or additive.

    \b
    Example:
      distlm ngram data/corpus --out models/kn5
      distlm ngram data/corpus --out models/trigram smoothing=interpolated order=3
      distlm ngram data/large --out models/pruned 'prune=[0,0,1]' ray.address=auto
    """
    config = line.settings(NgramConfig).load()
    if not line.paths or not out:
        raise UserError("give prepared data and a folder to write: distlm ngram DATA --out MODEL")
    from distlm.commands.models import ngram

    folder, counts = ngram(line.paths, out, config)
    sizes = ", ".join(f"{count:,} {order}-grams" for order, count in enumerate(counts, 1))
    print(f"{folder}: {config.smoothing}, with {sizes}")


def mix(
    models: Annotated[
        list[str] | None,
        Argument(metavar="MODEL [MODEL]", help="Model folders, run folders or ARPA files."),
    ] = None,
    fit: Annotated[
        str | None,
        Option(metavar="DATA", help="Prepared data: it gives the vocabulary, and fits any weights."),
    ] = None,
    out: ModelOut = None,
    weights: Annotated[
        str,
        Option(
            metavar="|".join(_WEIGHTS), help="One fitted weight, 0.5, or one for each frequency of context."
        ),
    ] = "fitted",
    cache: Annotated[int | None, Option(metavar="N", help="Add a cache of the last N words.")] = None,
) -> None:
    """Mix two models into one, or add a cache to one or two.

    \b
    Example:
      distlm mix runs/first models/kn5 --fit data/corpus --out models/mixed
      distlm mix runs/first models/kn5 --fit data/corpus --out models/cached --cache 2000
    """
    if not models or not 2 - (cache is not None) <= len(models) <= 2 or not fit or not out:
        usage = "distlm mix MODEL MODEL --fit DATA --out MODEL"
        raise UserError(f"give two models, or one with --cache N, then data and a folder: {usage}")
    require_choice("weights", weights, _WEIGHTS)
    from distlm.commands.models import mix
    from distlm.scoring.cache import MOST_WORDS

    if cache is not None and not 1 <= cache <= MOST_WORDS:
        raise UserError(f"--cache {cache} is not allowed: it must be from 1 to {MOST_WORDS:,}")
    if cache and weights == "half":
        raise UserError("a cache is always fitted; drop --weights half")
    rows = mix(models, fit, out, weights, cache)
    if weights == "half":
        first, second, mixture = (row["model"] for row in rows)
        return print(f"{mixture}: half {first}, and half {second}")
    columns = Column("model", "model"), Column("weight", "weight"), Column("perplexity", "validation", ".2f")
    alone = Column("weight_alone", "weight in lone records"), Column("perplexity_alone", "validation", ".2f")
    print(as_text(rows, [*columns, *alone]))


def export(
    model: ModelPath = None,
    format: Annotated[str, Option(metavar="|".join(_FORMATS), help="What to write.")] = "model",
    out: Annotated[
        str | None,
        Option(metavar="PATH", help="A new folder, or a new file, which .gz, .bz2, .xz or .zst compresses."),
    ] = None,
    vectors: Vectors = "input",
    prior: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="Shrink rare words towards their spelling, as far as helps DATA's validation.",
        ),
    ] = None,
) -> None:
    """Write a compact model, word vectors, MLflow or ARPA files.

    \b
    Example:
      distlm export runs/first --out models/first
      distlm export runs/first --format word2vec --out vectors.txt
      distlm export models/kn5 --format arpa --out kn5.arpa.gz
    """
    if not model or not out:
        raise UserError("give a model and where to write: distlm export MODEL [--format NAME] --out PATH")
    require_choice("format", format, _FORMATS)
    require_choice("vectors", vectors, ("input", "output"))
    if vectors != "input" and not format.startswith("word2vec"):
        raise UserError("--vectors goes with --format word2vec or word2vec-binary")
    if prior and format != "model":
        raise UserError("--prior writes a model folder; drop --format, and export that folder afterwards")
    from distlm.commands.models import export, export_with_prior

    if prior:
        columns = (
            Column("table", "prior on"),
            Column("strength", "strength", "g"),
            Column("perplexity", "validation", ".2f"),
        )
        return print(as_text(export_with_prior(model, out, prior), columns))
    place, description = export(model, out, format, vectors)
    print(f"{place}: {description}")
