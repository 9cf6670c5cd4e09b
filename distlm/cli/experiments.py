"""The commands that predict and measure: `plan`, `bench` and `reproduce`."""

import json
import logging

from distlm.cli.arguments import CommandLine, Json, option, takes_settings
from distlm.cli.runs import print_mlflow
from distlm.config.schema import BenchConfig, PlanConfig, PrepareConfig, TrainConfig
from distlm.config.unused import warn_of_unused
from distlm.errors import DistlmError, UserError
from distlm.tables import as_csv, as_text

log = logging.getLogger(__name__)


@takes_settings("[DATA]...", "Prepared data, settings as for train, and cluster.* and corpus.*.")
def plan(
    line: CommandLine,
    study: str | None = option("REPORT", "Predict by the scaling law in this report's folder."),
    out: str = option("DIR", "The folder for the table and the plot of several node counts.", "plan"),
    as_json: Json = False,
) -> None:
    """Predict a run's speed, memory and perplexity, and give its command.

    \b
    Example:
      distlm plan data/corpus model=mlp9 cluster.nodes=4 cluster.cores=16 cluster.link_gbps=10
      distlm plan corpus.tokens=1B corpus.vocab_size=50k train.budget=1h cluster.nodes=1,2,4,8
      distlm plan data/corpus train.budget=1h device=cuda cluster.gpus=8
    """
    from distlm.store.folder import Folder

    settings = line.settings(PlanConfig, data=line.paths)
    points = settings.sweep()
    if swept := [each for each in points[0][0] if not each.startswith("cluster.nodes=")]:
        raise UserError(f"plan compares only cluster.nodes; give {swept[0].partition('=')[0]} one value")
    by_nodes = {point.unchecked().cluster.nodes: point for _, point in points}
    from distlm.planning.recipe import explained
    from distlm.studies.plan import Plans, find_law, plan_folder, publish

    folder = plan_folder(Folder.for_output(out)) if len(by_nodes) > 1 else None
    plans = Plans([by_nodes[nodes] for nodes in sorted(by_nodes)], find_law(Folder(study)) if study else None)
    if plans.best.request.choices:
        log.info("%s", explained(plans.best.request.choices))
    warn_of_unused(plans.best.config, plans.best.request.typed)
    files = publish(plans, folder) if folder else []
    if as_json:
        return print(json.dumps(plans.as_json()))
    print(*plans.lines(files), sep="\n")


@takes_settings("[DATA]...", "Prepared data, or none for made-up words; settings as for train, and bench.*.")
def bench(
    line: CommandLine,
    out: str = option("DIR", "The folder for measurements, tables and plots.", "bench"),
) -> None:
    """Time the trainer and PyTorch baselines. The same command again goes on.

    \b
    Example:
      distlm bench model=mlp9 'bench.layouts=[1x1,2x1]' 'bench.vocab_sizes=[20000,200000]'
      distlm bench data/corpus 'bench.softmaxes=[exact,sampled]' bench.repeats=5 bench.seconds=2
      distlm bench data/corpus 'bench.budgets=[25s,100s]'    # perplexities, beside an LSTM and a transformer
    """
    settings = line.settings(BenchConfig, data=line.paths)
    budgets = settings.unchecked().bench.budgets  # A mistyped setting is refused before the slow imports.
    from distlm.studies.bench import OUT_OF_MEMORY, run_bench
    from distlm.studies.race import race
    from distlm.studies.results import bench_folder, publish
    from distlm.tracking.mirror import how_to_open
    from distlm.training.request import fill_in_bench

    if budgets:
        return print(race(settings, bench_folder(out)))
    config, folder = fill_in_bench(settings), bench_folder(out)
    measured = run_bench(config, folder)
    print(publish(config, measured, folder))
    print_mlflow(how_to_open(folder, config.tracking))
    failures = {repeat.get("failure") for repeats in measured.values() for repeat in repeats}
    if failures - {None, OUT_OF_MEMORY}:  # A lack of memory counts as a measurement.
        raise DistlmError("some points failed; the same command tries them again")


@takes_settings(
    "[ARCHIVE|DATA]",
    "NLTK's brown.zip, downloaded if left out, or other prepared data; settings as for train.",
)
def reproduce(
    line: CommandLine,
    out: str = option("DIR", "The folder for the data, the models and the table.", "table1"),
) -> None:
    """Reproduce the paper's Table 1. The same command again goes on.

    \b
    Example:
      distlm reproduce brown.zip --out table1
    """
    if len(line.paths) > 1:
        raise UserError("give one archive at most: distlm reproduce [ARCHIVE] --out DIR")
    if fixed := [text for text in line.overrides if text.lstrip("+~").startswith(("model=", "recipe"))]:
        raise UserError(f"the table chooses its own models; drop {fixed[0]}")
    from distlm.config.compose import Settings
    from distlm.data.dataset import Dataset
    from distlm.data.standard import BROWN, is_address
    from distlm.store.folder import Folder
    from distlm.store.results import ResultFolder
    from distlm.studies.table1 import COLUMNS, RECIPE, SCORES, Table1
    from distlm.tools.prepare import prepare

    settings = line.settings(TrainConfig, [RECIPE])
    folder = ResultFolder(Folder.for_output(out), [SCORES, "table.csv"])
    table = Table1(folder, settings)
    if line.paths and not is_address(line.paths[0]) and Folder(line.paths[0]).is_folder():
        data = Dataset.at(line.paths)
    else:
        brown = Settings(PrepareConfig, BROWN.settings, implied=BROWN.settings)
        data = prepare(line.paths, {}, (folder / "data").location, brown, BROWN).data
    if (rows := table.rows(data)) is None:
        return print(f"{folder}: paused; the same command goes on, if its limits allow")
    folder.put("table.csv", as_csv(rows))
    print(as_text(rows, COLUMNS))
    print(f"Perplexities. KN5 is the Kneser-Ney 5-gram. The table is in {folder / 'table.csv'}")
