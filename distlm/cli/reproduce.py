from typing import Annotated

import typer

from distlm.cli.settings import CommandLine, takes_settings
from distlm.errors import UserError


@takes_settings(
    "[ARCHIVE|DATA]",
    "NLTK's brown.zip, downloaded if left out, or other prepared data; settings as for train.",
)
def command(
    line: CommandLine,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder for the data, the models and the table.")
    ] = "table1",
) -> None:
    """Reproduce the paper's Table 1. The same command again goes on.

    \b
    Example:
      distlm reproduce brown.zip --out table1
    """
    from distlm.commands.prepare import prepare_brown
    from distlm.config.compose import Settings
    from distlm.config.schema import PrepareConfig, TrainConfig
    from distlm.corpus import brown
    from distlm.corpus.dataset import Dataset
    from distlm.experiments.table1 import COLUMNS, RECIPE, Table1
    from distlm.store.folder import Folder
    from distlm.tables import as_csv, as_text

    if len(line.paths) > 1:
        raise UserError("give one archive at most: distlm reproduce [ARCHIVE] --out DIR")
    if fixed := [each for each in line.overrides if each.lstrip("+~").startswith(("model=", "recipe"))]:
        raise UserError(f"the table chooses its own models; drop {fixed[0]}")
    folder, source = Folder.for_output(out), next(iter(line.paths), None)
    table = Table1(folder, line.settings(TrainConfig, [RECIPE]))
    if source and not brown.is_address(source) and Folder(source).is_folder():
        data = Dataset(Folder(source))
    else:
        data = prepare_brown(source, folder / "data", Settings(PrepareConfig, brown.SETTINGS).load())
    if (rows := table.rows(data)) is None:
        return print(f"{folder}: paused; the same command goes on, if its limits allow")
    folder.put("table.csv", as_csv(rows))
    print(as_text(rows, COLUMNS))
    print(f"Perplexities. KN5 is the Kneser-Ney 5-gram. The table is in {folder / 'table.csv'}")
