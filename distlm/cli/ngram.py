from typing import Annotated

import typer

from distlm.cli.arguments import Cfg, ConfigDir, ConfigName, Resolve, load_or_show, split_arguments
from distlm.errors import UserError


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="DATA... [KEY=VALUE]...", help="Prepared data, and settings."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="MODEL", help="The model folder to write.")] = None,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    resolve: Resolve = False,
) -> None:
    """Estimate an n-gram model.

    \b
    Example:
      distlm ngram data/corpus --out models/kn5
      distlm ngram data/corpus --out models/trigram smoothing=interpolated order=3
    """
    from distlm.config.compose import Settings
    from distlm.config.schema import NgramConfig

    paths, overrides = split_arguments(arguments)
    config = load_or_show(Settings(NgramConfig, overrides, config_dir, config_name), cfg, resolve)
    if not paths or not out:
        raise UserError("give prepared data and a folder to write: distlm ngram DATA --out MODEL")

    from distlm.corpus.dataset import Dataset
    from distlm.model.folder import new_model_folder
    from distlm.ngram.estimate import estimate

    data, folder = Dataset.at(paths), new_model_folder(out)
    model = estimate(data, config)
    model.save(folder)
    sizes = [f"{len(keys):,} {order}-grams" for order, keys in enumerate(model.ngrams.trie.keys, 1)]
    print(f"{folder}: {config.smoothing}, with {', '.join(sizes)}")
