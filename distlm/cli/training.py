"""The commands that lead from text to a trained network: `demo`, `prepare` and `train`."""

import itertools
import logging
import posixpath
import time
from typing import TYPE_CHECKING, Annotated

from typer import Option

from distlm.cli.runs import print_headline, print_mlflow, print_report
from distlm.cli.settings import CommandLine, takes_settings
from distlm.config.schema import PrepareConfig, TrainConfig
from distlm.errors import DistlmError, UserError
from distlm.tables import printable

if TYPE_CHECKING:
    from distlm.config.compose import Settings
    from distlm.data.preparation.samples import Preview

_PREVIEW_CHARACTERS = 100

log = logging.getLogger(__name__)


@takes_settings("", "Settings, as for train.")
def demo(
    line: CommandLine,
    out: Annotated[str, Option(metavar="DIR", help="The folder for the text, data and run.")] = "distlm-demo",
) -> None:
    """Prepare, train and evaluate on Python's own documentation.

    It trains with recipe=auto for 45 s, unless you give a recipe or a length.

    \b
    Example:
      distlm demo --out /tmp/demo train.epochs=2
    """
    from distlm.config.compose import Settings
    from distlm.store.folder import Folder

    if line.paths:
        raise UserError(f"{line.paths[0]} is not a KEY=VALUE setting; name the demo's folder with --out")
    folder = Folder.for_output(out)
    data, run = folder / "data", folder / "run"
    given = Settings(TrainConfig, line.overrides, line.config_dir, line.config_name).given()
    from distlm.commands.demo import default_settings, demo

    settings = line.settings(TrainConfig, default_settings(run, given), data=data.location, run=run.location)
    result = demo(folder, settings)
    print("Test perplexity (lower is better)")
    for name, perplexity in result.perplexities.items():
        print(f"  {name:12}{perplexity:8.1f}")
    print("Nearest words")
    for word, nearest in result.neighbors.items():
        print(f"  {word:12}{', '.join(nearest)}")
    print(f"The run is in {run}")
    if result.mlflow:
        print(f"To see it in MLflow: {result.mlflow}")


@takes_settings(
    "INPUT...", "Files, folders, globs or URIs of text, JSON, Parquet, Arrow, CSV or TSV, and settings."
)
def prepare(
    line: CommandLine,
    out: Annotated[str | None, Option(metavar="DATA", help="The folder to write.")] = None,
    valid: Annotated[
        list[str] | None, Option(metavar="FILE", help="Validation text, in place of split.valid.")
    ] = None,
    test: Annotated[
        list[str] | None, Option(metavar="FILE", help="Test text, in place of split.test.")
    ] = None,
    corpus: Annotated[
        str | None,
        Option(
            metavar="brown|ptb|wikitext2", help="A standard corpus. INPUT is a copy, or it is downloaded."
        ),
    ] = None,
) -> None:
    """Turn text into token shards and a vocabulary.

    \b
    Example:
      distlm prepare corpus.txt.gz --out data/corpus vocab.min_count=3
      distlm prepare 's3://bucket/crawl/*.jsonl.zst' --out s3://bucket/data text_field=body ray.address=auto
      distlm prepare --corpus brown --out data/brown
    """
    from distlm.commands.prepare import prepare
    from distlm.data.standard import CORPORA

    if max(len(valid or ()), len(test or ())) > 1:
        raise UserError("give --valid and --test once each; a folder or a quoted glob names several files")
    held_out = {name: paths[0] for name, paths in (("valid", valid), ("test", test)) if paths}
    if corpus not in (None, *CORPORA):
        raise UserError(
            f"there is no --corpus {corpus}; choose from {', '.join(CORPORA)}, or give your files as INPUT"
        )
    standard = CORPORA[corpus] if corpus else None
    settings = line.settings(PrepareConfig, standard.settings if standard else ())
    if not out or not (line.paths or corpus):
        raise UserError("give text files and a folder to write: distlm prepare INPUT... --out DATA")

    data, previews, _ = prepare(line.paths, held_out, out, settings, standard)
    print(f"{data}: a vocabulary of {data.vocab_size:,}")
    print(f"{'':6}{'records':>14}{'tokens':>16}{'unknown':>10}")
    for name, split in data.manifests[0]["splits"].items():
        unknown = split["oov"] / max(split["tokens"], 1)
        print(f"{name:6}{split['records']:>14,}{split['tokens']:>16,}{unknown:>10.2%}", flush=True)
    _show_previews(previews)


def _show_previews(previews: list["Preview"]) -> None:
    """Log each record above its tokens. Standard output keeps to the table, which programs may read."""
    for file, group in itertools.groupby(previews, lambda each: each.file):
        log.info("\n%s begins", printable(posixpath.basename(file)))
        for preview in group:
            for label, text in ("read", preview.text), ("tokens", " | ".join([*preview.tokens, "</s>"])):
                more = "..." * (len(text) > _PREVIEW_CHARACTERS)
                log.info("  %-8s%s%s", label, printable(text[:_PREVIEW_CHARACTERS]), more)


@takes_settings("DATA...", "Prepared data, and settings.")
def train(
    line: CommandLine,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="The folder for this run.")] = None,
    multirun: Annotated[
        bool, Option("--multirun", "-m", help="Sweep KEY=A,B and KEY=range(N): a run in RUN for each.")
    ] = False,
) -> None:
    """Train a model, or resume the one in RUN with its stored settings.

    \b
    Example:
      distlm train data/corpus --run runs/auto train.budget=10m
      distlm train data/corpus --run runs/first model=mlp9 parallel.vocab=2
      distlm train -m data/corpus --run runs/sweep model.hidden=50,100 "seed=range(3)"
    """
    started, settings = time.monotonic(), line.settings(TrainConfig, data=line.paths, run=run)
    if multirun:
        return _sweep(settings)
    settings.unchecked()  # A mistyped setting is refused before the slow imports.
    from distlm.commands.train import train
    from distlm.training.request import fill_in

    result = train(fill_in(settings), started)
    print_headline(str(result.run), result.status)
    print_mlflow(result.mlflow)


def _sweep(settings: "Settings[TrainConfig]") -> None:
    points = settings.sweep()
    from distlm.commands.train import train_sweep

    total, failures, report, mlflow = train_sweep(points)
    if report:
        print_report(report)
    print_mlflow(mlflow)
    if failures:
        raise DistlmError(f"{len(failures)} of {total} points failed: {'; '.join(failures)}")
