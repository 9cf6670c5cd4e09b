from typing import Annotated

import typer

from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError


@takes_settings("DATA...", "Prepared data, and settings.")
def command(
    line: CommandLine,
    out: Annotated[str | None, typer.Option(metavar="MODEL", help="The model folder to write.")] = None,
) -> None:
    """Estimate an n-gram model.

    smoothing= is kneser_ney, interpolated, classes, katz or additive.

    \b
    Example:
      distlm ngram data/corpus --out models/kn5
      distlm ngram data/corpus --out models/trigram smoothing=interpolated order=3
    """
    from distlm.config.schema import NgramConfig

    config = line.settings(NgramConfig).load()
    if not line.paths or not out:
        raise UserError("give prepared data and a folder to write: distlm ngram DATA --out MODEL")

    from distlm.corpus.dataset import Dataset
    from distlm.model_folder import new_model_folder
    from distlm.ngram.estimate import estimate

    data, folder = Dataset.at(line.paths), new_model_folder(out)
    model = estimate(data, config)
    model.save(folder)
    sizes = [f"{len(keys):,} {order}-grams" for order, keys in enumerate(model.ngrams.trie.keys, 1)]
    print(f"{folder}: {config.smoothing}, with {', '.join(sizes)}")
