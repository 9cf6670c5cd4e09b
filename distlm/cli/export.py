from typing import Annotated

import typer

from distlm.errors import UserError


def command(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="An n-gram model's folder.")] = None,
    format: Annotated[str | None, typer.Option(metavar="arpa", help="What to write.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="A new file. .gz, .bz2, .xz or .zst compresses it.")
    ] = None,
) -> None:
    """Write a model in another program's format.

    \b
    Example:
      distlm export models/kn5 --format arpa --out kn5.arpa.gz
    """
    if not model or format != "arpa" or not out:
        raise UserError("give a model, a format and a file: distlm export MODEL --format arpa --out FILE")

    from distlm.model.folder import NGRAM, StoredModel
    from distlm.ngram.arpa_writer import write_arpa
    from distlm.ngram.model import NgramModel
    from distlm.storage import Folder

    stored = StoredModel.find(Folder(model))
    if stored.family != NGRAM:
        raise UserError(f"{stored.folder} is of the {stored.family} family; give a model from `distlm ngram`")
    if Folder(out).exists():
        raise UserError(f"{Folder(out)} exists; delete it, or choose another --out")
    file = Folder.for_output(out)
    write_arpa(NgramModel.load(stored), file)
    print(f"{file}: an ARPA file of order {stored.manifest['model']['order']}")
