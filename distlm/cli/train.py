"""The commands that train networks: `train`, for one run or a sweep, and `demo`."""

import logging
import time
from typing import TYPE_CHECKING

from distlm.cli.arguments import CommandLine, flag, option, takes_settings
from distlm.cli.runs import print_headline, print_mlflow, print_report
from distlm.config.schema import PrepareConfig, TrainConfig
from distlm.config.values import check
from distlm.errors import DistlmError, UserError

if TYPE_CHECKING:
    from distlm.config.compose import Settings
    from distlm.store.folder import Folder

_DEMO_TEXT = "python-docs.txt"
_DEMO_BUDGET = "train.budget=45s"  # Preparing and evaluating take the rest of a minute.
_DEMO_PREPARATION = "tokenizer.lowercase=true", "tokenizer.fold_digits=true", "vocab.min_count=3"
_DEMO_WORDS = "file", "integer", "returns", "two", "should", "first"

log = logging.getLogger(__name__)


@takes_settings("DATA...", "Prepared data, and settings.")
def train(
    line: CommandLine,
    run: str | None = option("RUN", "The folder for this run.", names="--run"),
    multirun: bool = flag("--multirun -m", "Sweep KEY=A,B and KEY=range(N): a run in RUN for each."),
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
    from distlm.store.folder import Folder
    from distlm.tracking.mirror import how_to_open
    from distlm.training.request import fill_in, slowness_of_workers
    from distlm.training.run import train_run

    request = fill_in(settings, slowness=slowness_of_workers)
    status, folder = train_run(request, started), Folder(str(request.config.run))
    print_headline(str(folder), status)
    print_mlflow(how_to_open(folder, request.config.tracking))


def _sweep(settings: "Settings[TrainConfig]") -> None:
    """Train every point and compare the runs. A point that fails does not stop the rest."""
    points = settings.sweep()
    from distlm.store.folder import MANIFEST
    from distlm.studies.report import report_folder, write_report
    from distlm.studies.sweep import Sweep
    from distlm.tracking.mirror import how_to_open, mirrored_ids, send_measured

    sweep = Sweep.of(points)
    results = report_folder(sweep.folder, "--run")
    failures = sweep.execute()
    if runs := [training.run for training in sweep.trainings.values() if training.run.exists(MANIFEST)]:
        report = write_report(runs, results)
        if sweep.tracking.enabled and mirrored_ids(sweep.folder):
            send_measured(sweep.folder, sweep.tracking, sweep.folder)
        print_report(report)
    print_mlflow(how_to_open(sweep.folder, sweep.tracking))
    if failures:
        raise DistlmError(f"{len(failures)} of {len(sweep.trainings)} points failed: {'; '.join(failures)}")


@takes_settings("", "Settings, as for train.")
def demo(
    line: CommandLine,
    out: str = option("DIR", "The folder for the text, data and run.", "distlm-demo"),
) -> None:
    """Prepare, train and evaluate on Python's own documentation.

    It trains with recipe=auto for 45 s, unless you give a recipe or a length.

    \b
    Example:
      distlm demo --out /tmp/demo train.epochs=2
    """
    if line.paths:
        raise UserError(f"{line.paths[0]} is not a KEY=VALUE setting; name the demo's folder with --out")
    from distlm.config.compose import AUTO, Settings
    from distlm.store.folder import MANIFEST, Folder
    from distlm.tracking.mirror import how_to_open
    from distlm.training.identity import LENGTHS, has_saved
    from distlm.training.request import fill_in, slowness_of_workers
    from distlm.training.run import train_run

    folder = Folder.for_output(out)
    data, run = folder / "data", folder / "run"
    given, defaults = Settings(TrainConfig, line.overrides, line.config_dir, line.config_name).given(), []
    is_resumed = run.is_file(MANIFEST) and has_saved(run)
    if given.recipe in (None, AUTO) and not is_resumed:
        defaults.append(f"recipe={AUTO}")
        if given.keys.isdisjoint(LENGTHS):
            defaults.append(_DEMO_BUDGET)
    settings = line.settings(TrainConfig, defaults, data=data.location, run=run.location)
    check(settings.unchecked(), combinations=False)  # A mistake is refused before anything is written.

    if not (data.exists(MANIFEST) and folder.exists(_DEMO_TEXT)):
        _prepare_demo(folder)
    request = fill_in(settings, slowness=slowness_of_workers)
    train_run(request)
    _print_demo(run, data)
    if mlflow := how_to_open(run, request.config.tracking):
        print(f"To see it in MLflow: {mlflow}")


def _prepare_demo(folder: "Folder") -> None:
    from distlm.config.compose import Settings
    from distlm.data.python_docs import paragraphs
    from distlm.store.results import ResultFolder
    from distlm.tools.prepare import prepare

    results = ResultFolder(folder, [_DEMO_TEXT], later=["data", "run"])
    log.info("preparing Python's documentation in %s", folder)
    prose = (text for text in paragraphs() if "<s>" not in text.lower())  # A start mark gets a warning.
    results.put(_DEMO_TEXT, "\n".join(prose).encode())
    settings = Settings(PrepareConfig, _DEMO_PREPARATION)
    prepare([(folder / _DEMO_TEXT).location], {}, (folder / "data").location, settings)


def _print_demo(run: "Folder", data: "Folder") -> None:
    from distlm.data.dataset import Dataset
    from distlm.scoring.evaluation import evaluate
    from distlm.scoring.loading import open_network
    from distlm.scoring.models import Unigram
    from distlm.tools.words.vectors import WordVectors

    network, dataset = open_network(run), Dataset(data)
    print("Test perplexity (lower is better)")
    for name, model in (("this model", network), ("unigram", Unigram(network.vocabulary))):
        if result := evaluate(model, dataset.split("test", model.reach)):
            print(f"  {name:12}{result.perplexity:8.1f}")
    print("Nearest words")
    vectors, ids = WordVectors.of(network, "input"), network.vocabulary.ids
    for word in _DEMO_WORDS:
        if word in ids:
            nearest = vectors.nearest(ids[word], count=5, among=1000)
            print(f"  {word:12}{', '.join(vectors.by_word(nearest))}")
    print(f"The run is in {run}")
