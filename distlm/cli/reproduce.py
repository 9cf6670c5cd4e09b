from typing import Annotated

import typer

from distlm.cli.arguments import ConfigDir, split_arguments
from distlm.errors import UserError


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCHIVE|DATA] [KEY=VALUE]...",
            help="NLTK's brown.zip, downloaded if left out, or other prepared data; settings as for train.",
        ),
    ] = None,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for the data, the models and the table.")
    ] = "table1",
    config_dir: ConfigDir = None,
) -> None:
    """Reproduce the paper's Table 1. The same command again goes on.

    \b
    Example:
      distlm reproduce brown.zip --out table1
    """
    from distlm.config.compose import Settings
    from distlm.config.schema import PrepareConfig, TrainConfig
    from distlm.corpus import brown
    from distlm.corpus.dataset import Dataset
    from distlm.experiments.table1 import COLUMNS, Table1
    from distlm.experiments.tables import as_csv, as_text
    from distlm.runtime.preparing import prepare_brown
    from distlm.storage import Folder

    paths, overrides = split_arguments(arguments)
    if len(paths) > 1:
        raise UserError("give one archive at most: distlm reproduce [ARCHIVE] --out DIR")
    folder, source = Folder.for_output(out), next(iter(paths), None)
    table = Table1(folder, Settings(TrainConfig, overrides, config_dir))
    if source and not brown.is_address(source) and Folder(source).is_folder():
        data = Dataset(Folder(source))
    else:
        data = prepare_brown(source, folder / "data", Settings(PrepareConfig, brown.SETTINGS).load())
    if (rows := table.rows(data)) is None:
        return print(f"{folder}: paused; the same command goes on, if its limits allow")
    folder.put("table.csv", as_csv(rows))
    print(as_text(rows, COLUMNS))
    print(f"Perplexities. KN5 is the Kneser-Ney 5-gram. The table is in {folder / 'table.csv'}")
