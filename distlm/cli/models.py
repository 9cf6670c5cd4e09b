"""The commands that write a model without training a network: `ngram`, `mix` and `export`."""

from typing import Annotated, Literal

from typer import Argument, Option

from distlm.cli.arguments import CommandLine, ModelPath, Vectors, new_file, option, takes_settings
from distlm.config.schema import NgramConfig
from distlm.errors import UserError
from distlm.tables import Column, as_text

_MODEL_OUT = Option(metavar="MODEL", help="The model folder to write.")
_MIX_COLUMNS = [
    Column("model", "model"),
    Column("weight", "weight"),
    Column("perplexity", "validation", ".2f"),
    Column("weight_alone", "weight in lone records"),
    Column("perplexity_alone", "validation", ".2f"),
]
_PRIOR_COLUMNS = [
    Column("table", "prior on"),
    Column("strength", "strength", "g"),
    Column("perplexity", "validation", ".2f"),
]


@takes_settings("DATA...", "Prepared data, and settings.")
def ngram(line: CommandLine, out: Annotated[str | None, _MODEL_OUT] = None) -> None:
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
    from distlm.data.dataset import Dataset
    from distlm.ngram.estimation.driver import Estimation
    from distlm.runtime.tasks import runner
    from distlm.store.model_folder import new_model_folder

    data, folder = Dataset.at(line.paths), new_model_folder(out)
    estimation = Estimation(data, folder, config)
    is_local = estimation.is_small and not config.ray.address
    with runner(config.ray, config.workers or (1 if is_local else None)) as run:
        counts = estimation.execute(run)
    sizes = ", ".join(f"{count:,} {order}-grams" for order, count in enumerate(counts, 1))
    print(f"{folder}: {config.smoothing}, with {sizes}")


def mix(
    models: Annotated[
        list[str], Argument(metavar="MODEL [MODEL]", help="Model folders, run folders or ARPA files.")
    ],
    out: Annotated[str, _MODEL_OUT],
    fit: str | None = option("DATA", "Prepared data: it gives the vocabulary, and fits any weights."),
    weights: Literal["fitted", "half", "binned"] = option(
        "fitted|half|binned", "One fitted weight, 0.5, or one for each frequency of context.", "fitted"
    ),
    cache: int | None = option("N", "Add a cache of the last N words."),
) -> None:
    """Mix two models into one, or add a cache to one or two.

    \b
    Example:
      distlm mix runs/first models/kn5 --fit data/corpus --out models/mixed
      distlm mix runs/first models/kn5 --fit data/corpus --out models/cached --cache 2000
    """
    if len(models) > 2 or (len(models) == 1 and cache is None):
        raise UserError(
            "give two models, or one with --cache N: distlm mix MODEL MODEL --fit DATA --out MODEL"
        )
    from distlm.scoring.mixture import MOST_WORDS
    from distlm.tools.export import mix

    if cache is not None and not 1 <= cache <= MOST_WORDS:
        raise UserError(f"--cache {cache} is not allowed: it must be from 1 to {MOST_WORDS:,}")
    if cache and weights == "half":
        raise UserError("a cache is always fitted; drop --weights half")
    if not fit and weights != "half":
        raise UserError("give --fit DATA to fit the weights on, or else --weights half")
    rows = mix(models, fit, out, weights, cache)
    if weights == "half":
        first, second, mixture = (row["model"] for row in rows)
        return print(f"{mixture}: half {first}, and half {second}")
    print(as_text(rows, _MIX_COLUMNS))


def export(
    model: ModelPath,
    out: Annotated[
        str,
        Option(metavar="PATH", help="A new folder, or a new file, which .gz, .bz2, .xz or .zst compresses."),
    ],
    format: Literal["model", "word2vec", "word2vec-binary", "mlflow", "arpa"] = option(
        "model|word2vec|word2vec-binary|mlflow|arpa", "What to write.", "model"
    ),
    vectors: Vectors = "input",
    prior: str | None = option(
        "DATA", "Shrink rare words towards their spelling, as far as helps DATA's validation."
    ),
) -> None:
    """Write a compact model, word vectors, MLflow or ARPA files.

    \b
    Example:
      distlm export runs/first --out models/first
      distlm export runs/first --format word2vec --out vectors.txt
      distlm export models/kn5 --format arpa --out kn5.arpa.gz
    """
    if vectors != "input" and not format.startswith("word2vec"):
        raise UserError("--vectors goes with --format word2vec or word2vec-binary")
    if prior and format != "model":
        raise UserError("--prior writes a model folder; drop --format, and export that folder afterwards")
    from distlm.store.folder import Folder
    from distlm.tools import export

    place = Folder(model)
    if prior:
        return print(as_text(export.with_prior(place, out, prior), _PRIOR_COLUMNS))
    if format == "model":
        written = export.as_model(place, out)
    elif format == "mlflow":
        written = export.as_mlflow(place, out)
    elif format == "arpa":
        written = export.as_arpa(place, new_file(out))
    else:
        written = export.as_word2vec(place, new_file(out), vectors, binary=format == "word2vec-binary")
    print(f"{Folder(out)}: {written}")
