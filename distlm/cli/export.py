from typing import TYPE_CHECKING, Annotated

import typer

from distlm.cli.arguments import ModelPlace, Side, new_file, one_of
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.store.folder import Folder

_FORMATS = ("model", "word2vec", "word2vec-binary", "mlflow", "arpa")


def command(
    model: ModelPlace = None,
    format: Annotated[str, typer.Option(metavar="|".join(_FORMATS), help="What to write.")] = "model",
    out: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="A new folder, or a new file, which .gz, .bz2, .xz or .zst compresses."
        ),
    ] = None,
    vectors: Side = "input",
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
    one_of("format", format, _FORMATS)
    one_of("vectors", vectors, ("input", "output"))
    if vectors != "input" and not format.startswith("word2vec"):
        raise UserError("--vectors goes with --format word2vec or word2vec-binary")

    from distlm.store.folder import Folder

    if format == "model":
        _model(Folder(model), out)
    elif format == "mlflow":
        _mlflow(Folder(model), out)
    elif format == "arpa":
        _arpa(Folder(model), new_file(out))
    else:
        _word2vec(Folder(model), new_file(out), vectors, binary=format.endswith("binary"))


def _model(place: "Folder", out: str) -> None:
    from distlm.model_folder import new_model_folder
    from distlm.scoring.loading import open_model, unloaded

    folder = new_model_folder(out)
    open_model(place, run=unloaded).save(folder)
    print(f"{folder}: a model folder that needs nothing else")


def _mlflow(place: "Folder", out: str) -> None:
    from distlm.runs.packaging import write_mlflow_model
    from distlm.scoring.loading import open_model, unloaded
    from distlm.store.folder import Folder

    folder = Folder.for_output(out)
    if folder.names():
        raise UserError(f"{folder} is not empty; delete it, or choose another --out")
    write_mlflow_model(open_model(place, run=unloaded).save, folder)
    print(f"{folder}: an MLflow model")


def _arpa(place: "Folder", file: "Folder") -> None:
    from distlm.model_folder import NGRAM, StoredModel
    from distlm.ngram.arpa_writer import write_arpa
    from distlm.ngram.model import NgramModel

    if place.is_file():
        raise UserError(f"{place} is a file already; give a model folder from `distlm ngram`")
    stored = StoredModel.find(place)
    if stored.family != NGRAM:
        raise UserError(f"{stored.folder} is of the {stored.family} family; give a model from `distlm ngram`")
    write_arpa(NgramModel.load(stored), file)
    print(f"{file}: an ARPA file of order {stored.manifest['model']['order']}")


def _word2vec(place: "Folder", file: "Folder", side: str, binary: bool) -> None:
    from distlm.corpus.readers.compression import compressor_for
    from distlm.lexical.vectors import WordVectors
    from distlm.scoring.loading import open_network

    space = WordVectors.of(open_network(place), side)
    file.put_chunks("", lambda: map(compressor_for(file.name), space.as_word2vec(binary)))
    print(f"{file}: {len(space.values):,} {side} vectors of {space.values.shape[1]} numbers")
